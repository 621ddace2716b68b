"""Makes a model again without its checkpoint, by running the engine's own set-up on scratch weights.

A builder records a real load (`recording`). An engine replays it, and swaps the scratch for the cached
weights (`replaying`). Another release of it loads in earnest, a layer at a time (`sharing`).
Nothing here knows an engine or a quantization.
"""
