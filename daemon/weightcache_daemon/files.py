"""Writes a file so that no reader sees part of it."""

from weightcache.files import write_whole

__all__ = ["write_whole"]
