"""What a keeper can tell a builder to do. Each order ends with one report."""

import os

# Its value tells a builder, and all that it starts, from the GPU's other users.
MARK_VARIABLE = "WEIGHTCACHE_BUILDER"


def tunables() -> dict[str, str]:
    """A builder's settings for glibc, which `bulk` relies on. The user's own come last, and so win."""
    ours = "glibc.cpu.x86_non_temporal_threshold=0x80000"
    return {"GLIBC_TUNABLES": ":".join(filter(None, [ours, os.environ.get("GLIBC_TUNABLES")]))}


class Action:
    # Resolve a component's settings and check its files.
    PLAN = "plan"
    # Run the engine on the host, and say how much memory the result needs.
    LOAD = "load"
    # Put what was loaded into segments.
    FILL = "fill"
    # Compare what was loaded with a resident shard.
    COMPARE = "compare"
    # Check a resident shard against its digests, and against that of its checkpoint.
    CHECK = "check"
    # Start the engine itself. The first start loads and publishes, and the second attaches.
    START = "start"
    # Read what that start has tuned.
    READ_TUNING = "read_tuning"
    # End that start.
    STOP = "stop"
    # Hand over one rank's shard, after both starts.
    TAKE = "take"
    # Check a shard that an engine has handed back.
    ADOPT = "adopt"
    # Copy a shard to another kind of memory.
    MOVE = "move"
    # Digest the file of a user's function.
    DIGEST = "digest"
    # Give a shard its tuning table.
    TUNE = "tune"
    # Call the user's warm-up function on a shard.
    WARM = "warm"
    # Call it to measure its peak, and tune nothing.
    PROBE = "probe"
    # Free workspaces. With a shard, also check that it is intact.
    SWEEP = "sweep"
    # Read GPU memory from NVML.
    MEASURE = "measure"
