"""What every engine's ranks do alike: load, publish, prove and attach."""
