"""The worker process. It answers one question from `workers`, in lines of JSON."""

import json
import os
import sys

from weightcache.errors import WeightCacheError
from weightcache.protocol.status import as_failure
from weightcache_daemon.native.plan import plan
from weightcache_daemon.settings import Settings, Span, from_json
from weightcache_daemon.supervisor.processes import die_with_parent
from weightcache_daemon.warmup import meter


def _main(action: str, *arguments: str) -> None:
    die_with_parent(os.getppid())
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library may print

    def say(**fields: object) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    try:
        if action == "free":
            say(found=meter.free_bytes(arguments))
        elif action == "gpus":
            from weightcache.devices import gpu

            say(found=gpu.visible_gpus())
        else:
            settings, span = from_json(Settings, arguments[0]), from_json(Span, arguments[1])
            say(found=plan(settings, span, lambda stage: say(stage=stage)).SerializeToString().hex())
    except WeightCacheError as error:
        say(reason=error.reason, message=as_failure(error).message)


if __name__ == "__main__":
    _main(*sys.argv[1:])
