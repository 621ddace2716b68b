"""Lets a keeper tune host memory, which only the stand-in beside this file can do."""

import sys

if "serve" in sys.orig_argv:
    from weightcache_daemon.keeper.builds import preparation

    preparation.gpu_ids = list
