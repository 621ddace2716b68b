import sys

from weightcache_daemon.process.interpreter import has_own_folder_first

# `python -m` puts the working folder first, where an engine's own modules could hide ones that we import.
# It is not there when `module_command` runs this through -c.
_is_there = has_own_folder_first() and "-c" not in sys.orig_argv[1:2]
_working = [sys.path.pop(0)] if _is_there else []
from weightcache_daemon.cli.main import main  # noqa: E402

sys.path[:0] = _working
sys.exit(main())
