"""What a keeper can tell a builder to do. Each order ends with one report."""

MAX_FRAME_BYTES = 1 << 30


class Action:
    # Resolve a component's settings and check its files.
    PLAN = "plan"
    # Run the engine on the host, and say how much memory the result needs.
    LOAD = "load"
    # Put what was loaded into segments.
    FILL = "fill"
    # Compare what was loaded with a resident shard.
    COMPARE = "compare"
    # Check a shard that an engine has handed back.
    ADOPT = "adopt"
