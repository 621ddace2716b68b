"""The builder: a child of the keeper that loads one rank and packs it into segments."""
