import sys

from weightcache_daemon.cli.main import main

sys.exit(main())
