"""The admission webhook. It keeps no state, so any replica of it can answer."""
