"""FlashInfer's tuning tables, and the compile caches that a keeper and its engines share."""
