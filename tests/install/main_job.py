"""Serve a model, attach, kill the engine and attach again, with only what an environment has installed."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

ENGINE = """
import json, sys, torch, weightcache
from transformers import AutoModelForCausalLM

def answer(model):
    prompt = torch.arange(10, 18, device=model.device)[None]
    tokens = model.generate(prompt, do_sample=False, min_new_tokens=16, max_new_tokens=16)
    return [tokens.tolist(), model(tokens).logits[0, -1].tolist()]

model = weightcache.from_pretrained(AutoModelForCausalLM, sys.argv[1])
cache = weightcache.attachment_of(model)
print(json.dumps({
    "package": weightcache.__file__,
    "generation": cache.manifest.key.generation,
    "shared": all(map(cache.holds, model.parameters())),
    "attached": answer(model),
    "disk": answer(AutoModelForCausalLM.from_pretrained(sys.argv[2]).to(model.device)),
}), flush=True)
sys.stdin.read()
"""


@contextmanager
def _until_killed(environment, *command, **pipes):
    with subprocess.Popen(environment.command(*command), **pipes, **environment.options) as process:
        try:
            yield process
        finally:
            process.kill()


def check(environment, model, folder):
    """WEIGHTCACHE_SOCKET_DIR must be set."""
    served = shutil.copytree(model, folder / "served")

    def one_engine():
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with _until_killed(environment, "python", "-c", ENGINE, served, model, **pipes) as engine:
            line = engine.stdout.readline()
            assert line, f"the engine exited with status {engine.wait()}"
            assert json.loads(environment.run("weightcache", "status", "--json"))["leases"] == 1
        return json.loads(line)

    with _until_killed(environment, "weightcache", "serve", served) as keeper:
        environment.run("weightcache", "status", "--wait=300")
        first = one_engine()
        (served / "model.safetensors").unlink()  # so only the keeper can supply the next engine
        second = one_engine()
        keeper.terminate()
        assert keeper.wait() == 0

    assert Path(first["package"]).is_relative_to(environment.folder)
    assert first["shared"]
    assert first["attached"] == first["disk"]
    assert second == first
