import sys

# `python -m` puts the working folder first, where an engine's own modules could hide ones that we import.
_working = [] if getattr(sys.flags, "safe_path", sys.flags.isolated) else [sys.path.pop(0)]
from weightcache_daemon.cli.main import main  # noqa: E402

sys.path[:0] = _working
sys.exit(main())
