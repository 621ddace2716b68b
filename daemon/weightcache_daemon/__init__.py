"""The daemon: a keeper that holds weights, and the builder that loads them."""
