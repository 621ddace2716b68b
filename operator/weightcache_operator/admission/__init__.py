"""The admission webhook. It writes nothing, so any replica of it can answer."""
