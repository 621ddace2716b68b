"""Forks an engine, and perhaps a standby, from a process that has done their imports."""
