"""The stages after the fill, as builders run them: tune, warm up, clean up."""
