"""Stands in for the package whose C library a test image lacks. No test has audio."""
