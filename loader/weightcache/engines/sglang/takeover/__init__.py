"""Under `weightcache run`, the next server starts ahead, and waits for its turn."""
