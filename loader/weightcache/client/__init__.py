"""What a process of an engine does to put weights into a cache."""
