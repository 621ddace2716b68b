"""Runs the real controller again and again, and kills it after each write that changes something."""

import asyncio
import os
import signal
import sys

from weightcache_operator.__main__ import main
from weightcache_operator.kube import Kube

request = Kube.request
writing = asyncio.Lock()  # or one write could land unseen while another's answer kills the process


async def fatal_request(self, method, where, body=None, **options):
    if method == "GET" or "/leases" in where or "dryRun" in (options.get("query") or ()):
        return await request(self, method, where, body, **options)
    async with writing:
        answer = await request(self, method, where, body, **options)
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
