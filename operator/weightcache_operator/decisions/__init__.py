"""Pure decisions: a snapshot goes in, and what should happen comes out. No I/O and no clock."""
