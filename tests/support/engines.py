"""An engine process that stays up, and runs what a test gives it."""

import json
import os
import subprocess
import textwrap

from tests.support.processes import python

LOOP = """
    import ast, gc, json, os, sys, traceback
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    names = {}
    gc.disable()  # collections would take a fifth of the imports' time
    exec("import os, torch, weightcache\\n" + sys.argv[1], names)
    gc.enable()
    for line in sys.stdin:
        body = ast.parse(json.loads(line)).body
        last = ast.Expression(body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None))
        try:
            exec(compile(ast.Module(body, []), "<test>", "exec"), names)
            answer = {"value": eval(compile(ast.fix_missing_locations(last), "<test>", "eval"), names)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers)
"""


class EngineError(Exception):
    """Has the traceback from the engine."""


class Engine:
    def __init__(self, imports, env, prefix):
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        command = [*prefix, *python(LOOP, textwrap.dedent(imports))]
        self.process = subprocess.Popen(command, env={**os.environ, **env}, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()

    def begin(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin)
        return self

    def result(self):
        """The value of the code's last line."""
        line = self.process.stdout.readline()
        assert line, f"the engine exited with status {self.process.wait()}"
        answer = json.loads(line)
        if "error" in answer:
            raise EngineError(answer["error"])
        return answer["value"]

    def run(self, code):
        return self.begin(code).result()
