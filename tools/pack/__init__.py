"""Packs an engine's official wheel for a GPU machine that has torch, and no network."""
