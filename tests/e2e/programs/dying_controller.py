"""Runs the real controller again and again, and kills it after each write that changes something."""

import os
import signal
import sys

from weightcache_operator.__main__ import main
from weightcache_operator.kube import Kube

request = Kube.request


async def fatal_request(self, method, where, body=None, **options):
    answer = await request(self, method, where, body, **options)
    if method != "GET" and "/leases" not in where and "dryRun" not in (options.get("query") or ()):
        print("killed after", method, where, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return answer


Kube.request = fatal_request
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
while True:
    if os.fork() == 0:  # the imports are done, so each life starts at once
        main()
        os._exit(0)
    os.wait()
