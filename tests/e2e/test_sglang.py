"""The SGLang example on real pods."""

import json

import pytest

from tests.e2e.images import STAND_IN_GPU
from tests.e2e.objects import DAEMONS, loads, name_of, pod_spec, serving, uid_of
from tests.e2e.wheels import await_build, mounted, packages_of
from tools.sandbox.cluster import until

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

SMALL = "--max-total-tokens=2048 --context-length=256 --grammar-backend=none --device=cpu"
ENVIRONMENT = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_CPU_OMP_THREADS_BIND": "0"}
ASK = """
import json, os, urllib.request as u
greedy = dict(max_new_tokens=8, temperature=0, ignore_eos=True)
body = dict(text="Paris is", sampling_params=greedy, return_logprob=True, cache_salt=os.urandom(8).hex())
request = u.Request("http://127.0.0.1:30000/generate", json.dumps(body).encode())
request.add_header("Content-Type", "application/json")
print(json.dumps(json.load(u.urlopen(request, timeout=60))["meta_info"]["output_token_logprobs"]))
"""
KILL = """
import psutil
found = (each for each in psutil.process_iter() if "".join(each.cmdline()).startswith("sglang::sched"))
min(found, key=psutil.Process.create_time).kill()
"""


def answer(cluster, pod):
    return json.loads(until(lambda: cluster.execute(name_of(pod), "python3", "-c", ASK), "an answer", 300))


def logged(cluster, pod, words):
    return cluster.kubectl("logs", name_of(pod), "-c", "engine").count(words)


@pytest.mark.parametrize("how", ["fork", "standby"])
def test_stock_sglang_gains_the_label_and_answers_as_before_through_a_kill(
    local, unavailable, namespace, tmp_path, how
):
    if not packages_of("sglang").exists():
        unavailable("needs SGLang's wheel in build/sglang, which `make test-sglang` installs")
    volumes, as_image = mounted("sglang", tmp_path, ENVIRONMENT)
    cluster = namespace("privileged")
    cache, deployment, _ = cluster.example("sglang.yaml")
    template, labels = deployment["spec"]["template"], {"app": "smollm"}
    deployment["metadata"]["name"], deployment["spec"]["selector"] = "smollm", {"matchLabels": labels}
    template["metadata"]["labels"], template["spec"]["volumes"] = labels, volumes
    (container,) = pod_spec(deployment)["containers"]
    del container["resources"]
    script = container["args"][0].replace("Qwen/Qwen3-8B", f"/model {SMALL} --disable-overlap-schedule")
    container |= {"image": STAND_IN_GPU.name, "args": [script], **as_image}
    container["securityContext"] = {"runAsUser": 1234}
    container["env"] += [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "engine"}]
    cluster.apply(deployment)
    (plain,) = serving(cluster)
    expected = answer(cluster, plain)

    template["metadata"]["labels"] = labels | {"weightcache.io/cache": "auto"}
    template["metadata"]["annotations"] = {"weightcache.io/run": how}
    if how == "fork":  # with `auto`, the daemon would have the engine's user
        cache["metadata"]["name"] = template["metadata"]["labels"]["weightcache.io/cache"] = (
            "smollm-deployment"
        )
        cache["spec"] = {"targetRef": {"kind": "Deployment", "name": "smollm"}}
        cache["spec"]["podTemplate"] = {"securityContext": {"runAsUser": 4321}}
        cluster.apply(cache)
    cluster.apply(deployment)
    await_build(cluster, "smollm-deployment")
    (engine,), (daemon,) = serving(cluster, other_than=[plain]), cluster.pods(DAEMONS)
    users = [cluster.execute(name_of(each), "id", "-u").strip() for each in (engine, daemon)]
    assert users == ["1234", "4321" if how == "fork" else "1234"]
    resolved = cluster.get("weightcache", "smollm-deployment")["status"]["resolved"]
    assert (resolved["engine"], resolved["dtype"], resolved["model"]) == ("sglang", "bfloat16", "/model")
    if ahead := how == "standby":
        until(lambda: logged(cluster, engine, "A standby is ready"), "a standby", 300)
    assert (answer(cluster, engine), logged(cluster, engine, "Attached to")) == (expected, 1 + ahead)

    cluster.execute(name_of(engine), "python3", "-c", KILL)
    until(lambda: logged(cluster, engine, "Attached to") == 2 + ahead, "another scheduler to attach", 300)
    assert logged(cluster, engine, "of KV memory in") == ahead
    assert answer(cluster, engine) == expected
    (now,) = serving(cluster)
    assert (uid_of(now), now["status"]["containerStatuses"][0]["restartCount"]) == (uid_of(engine), 0)
    assert loads(cluster, daemon) == 1
