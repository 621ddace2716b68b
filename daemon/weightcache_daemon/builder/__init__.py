"""The builder: a child of the keeper that does all the work that needs an engine or CUDA."""
