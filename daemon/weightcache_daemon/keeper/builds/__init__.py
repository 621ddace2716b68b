"""How the keeper has builders load, tune, warm up and clean up."""
