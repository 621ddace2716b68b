"""The `weightcache` command."""
