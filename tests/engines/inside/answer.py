"""Runs in the wheel's environment, and answers calls to the functions of `sglang_side.py`.

Each call has a process of its own, forked after the imports: those are slow, and SGLang keeps global state.
"""

import json
import os
import sys
import traceback
from importlib import import_module


def _answer(side, name, arguments, environment):
    os.environ.update(environment)
    try:
        return {"value": getattr(side, name)(*arguments)}
    except BaseException as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # SGLang logs there
    side = import_module("sglang_side")
    for line in sys.stdin:
        if not (child := os.fork()):
            print(json.dumps(_answer(side, *json.loads(line)), default=str), file=answers, flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            sys.exit(f"a call ended with wait status {status}")


if __name__ == "__main__":
    main()
