"""What loads a model. Each engine has a folder, and a line in `registry`."""
