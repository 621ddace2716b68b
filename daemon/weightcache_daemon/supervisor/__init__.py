"""Keeps a keeper, and perhaps an engine, running inside one container."""
