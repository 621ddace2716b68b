"""What `weightcache plan` works out from checkpoints' headers."""
