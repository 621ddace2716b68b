"""Asks each NAME=URL steadily for up to half an hour, and prints its counts so far."""

import http.client
import json
import signal
import sys
import threading
import time
import urllib.request

_LONGEST_SECONDS = 1800
_PAUSE_SECONDS = 0.1


def keep_asking(url: str, counts: dict[str, float]) -> None:
    direct, last = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
    while True:
        time.sleep(_PAUSE_SECONDS)
        try:
            with direct.open(url, timeout=30) as reply:
                reply.read()
            has_failed = False
        except (OSError, http.client.HTTPException):
            has_failed = True
        now = time.monotonic()
        if last is not None:  # until the first answer, the Service may not have reached this node
            counts["sent"] += 1
            counts["failed"] += has_failed
            counts["longest_pause"] = max(counts["longest_pause"], now - last)
        if not has_failed:
            last = now
            counts["answered"] += 1


def main() -> None:
    urls = dict(each.split("=", 1) for each in sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    counts = {name: dict.fromkeys(("sent", "answered", "failed", "longest_pause"), 0.0) for name in urls}
    for name, url in urls.items():
        threading.Thread(target=keep_asking, args=(url, counts[name]), daemon=True).start()
    for line in range(2 * _LONGEST_SECONDS):
        print(json.dumps({name: dict(each, line=line) for name, each in counts.items()}), flush=True)
        time.sleep(0.5)


if __name__ == "__main__":
    main()
