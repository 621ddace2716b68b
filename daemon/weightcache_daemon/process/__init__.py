"""Spawns, forks, guards and reaps processes, for `run`, `launch`, `supervise` and builders."""
