"""A cache that follows a workload: what admission reads off its pods, and which replicas that makes."""

import copy
import json
import shlex
from dataclasses import replace
from fnmatch import fnmatch

import pytest

from tests.support import platforms
from tests.support.snapshots import (
    GOING,
    NOW,
    cache,
    conditions,
    later,
    of_kind,
    replica,
    settings_of,
    snapshot,
    steps,
    unplaced,
    variables,
)
from tests.support.targets import WEB, admitted, following, written
from weightcache_operator.api.spec import Access, Workload
from weightcache_operator.decisions.actions import Bind, Create, Delete, Restart
from weightcache_operator.decisions.auto import decide_auto
from weightcache_operator.decisions.views import Replica
from weightcache_operator.pods.daemon import daemon_pod
from weightcache_operator.pods.parts import UnwirableError
from weightcache_operator.pods.selectors import selects
from weightcache_operator.pods.wiring import Wiring
from weightcache_operator.pods.workloads import auto_name, restart_patch

IGNORED = "STORAGE_IGNORE_PATTERNS"
LWS = "leaderworkerset.sigs.k8s.io"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
DAEMONS = {"weightcache.io/role": "daemon", "weightcache.io/owner": "llama"}
LABELLED = {"spec": {"template": {"metadata": {"labels": {"weightcache.io/cache": "llama"}}}}}


def daemon_for(body, owner=None):
    seen = snapshot(owner or following(), [], [admitted(body, owner)])
    (made,) = (each.body for each in of_kind(Create, seen))
    (keeper,) = made["spec"]["containers"]
    return made["spec"], keeper, *settings_of(keeper)


def seeing(engines, *replicas, owner=None):
    """Each replica is given as the pod that it was made for, with any stage."""
    owner = owner or following()
    made = [
        replica(owner, at, *stage, gpus=["GPU"], asked=pod.asked) for at, (pod, *stage) in enumerate(replicas)
    ]
    return snapshot(owner, made, engines, target=LABELLED)


def test_the_daemon_has_the_pods_model_flags_gpus_token_volumes_user_and_nodes():
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    mounts = [{"name": "hub", "mountPath": "/root/.cache"}, {"name": "shm", "mountPath": "/dev/shm"}]
    account = {"name": "kube-api-access-x", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}
    volumes = [
        {"name": "hub", "persistentVolumeClaim": {"claimName": "hub"}},
        {"name": "shm", "emptyDir": {}},
    ]
    placed = {"nodeSelector": {"pool": "a"}, "tolerations": [{"key": "k"}], "serviceAccountName": "engine"}
    pod, keeper, settings = daemon_for(
        written(
            args=shlex.split("--model=$(M) --revision v2 -tp 2 --port 80 --seed=$(SEED) -q fp8"),
            env=[{"name": "M", "value": "org/llama"}, token],
            volumeMounts=[*mounts, account],
            resources={"limits": {"nvidia.com/gpu": "2", "memory": "9Gi"}, "requests": {"memory": "8Gi"}},
            securityContext={"runAsUser": 7, "privileged": True},
            spec={**placed, "volumes": [*volumes, {"name": account["name"]}, {"name": "a-proxys"}]},
        )
    )
    assert (settings.model, settings.engine) == ("hf://org/llama@v2", "vllm")
    assert settings.engine_args == ("-tp", "2", "-q", "fp8")
    assert (keeper["image"], keeper["securityContext"]) == ("vllm/vllm-openai:1", {"runAsUser": 7})
    assert keeper["resources"]["limits"] == {"memory": "9Gi", "nvidia.com/gpu": "2"}
    assert token in keeper["env"]
    assert "HOME" not in [each["name"] for each in keeper["env"]]
    for made, given in ((pod["volumes"], volumes), (keeper["volumeMounts"], mounts)):
        assert [each for each in made if not each["name"].startswith("weightcache-")] == given
    assert pod["tolerations"].pop()["key"] == "nvidia.com/gpu"
    assert {field: pod[field] for field in placed} == placed


def test_the_daemon_has_a_pods_model_in_a_store_with_its_keys():
    keys = [{"secretRef": {"name": "keys"}}]
    _, keeper, settings = daemon_for(written(args=["s3://bucket/llama/"], envFrom=keys))
    assert (settings.model, keeper["envFrom"]) == ("s3://bucket/llama", keys)


def test_what_the_spec_gives_wins():
    template = {"env": [{"name": "A", "value": "spec"}], "securityContext": {"runAsUser": 5}}
    owner = following(
        model="/m", engine={"name": "vllm", "image": "i", "args": ["--seed=1"]}, podTemplate=template
    )
    body = written(args=["$MODEL"], env=[{"name": "A", "value": "pod"}])
    _, keeper, settings = daemon_for(body, owner)
    assert (settings.model, settings.engine_args[-1], keeper["image"]) == ("/m", "--seed=1", "i")
    assert [each["value"] for each in keeper["env"] if each["name"] == "A"] == ["spec"]
    assert keeper["securityContext"]["runAsUser"] == 5


def test_engines_that_repel_each_other_have_daemons_that_do_and_none_repels_its_own():
    terms = [
        {"topologyKey": "zone", "labelSelector": {"matchLabels": labels}}
        for labels in ({"weightcache.io/cache": "llama"}, {"app": "noisy"})
    ]
    pod, *_ = daemon_for(written(spec={"affinity": {"podAntiAffinity": {REQUIRED: terms}}}))
    found = [each["labelSelector"]["matchLabels"] for each in pod["affinity"]["podAntiAffinity"][REQUIRED]]
    assert found == [{"app": "noisy"}, {"weightcache.io/cache": "llama"}, DAEMONS]
    selector = pod["affinity"]["podAntiAffinity"][REQUIRED][1]["labelSelector"]
    pods = written(), admitted(written()).body
    assert [selects(selector, each["metadata"]["labels"]) for each in pods] == [True, False]


def test_daemons_are_spread_as_their_engines_must_be():
    rule = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    own = rule | {"labelSelector": {}, "matchLabelKeys": ["pod-template-hash"]}
    pod, *_ = daemon_for(written(spec={"topologySpreadConstraints": [own]}))
    assert pod["topologySpreadConstraints"][1] == rule | {"labelSelector": {"matchLabels": DAEMONS}}


def test_the_daemon_downloads_as_the_pod_does_and_another_download_is_other_weights():
    def downloading(source, version="1"):
        mounts = [{"name": "s", "mountPath": "/m", "subPathExpr": "$(V)"}]
        first = [{"name": "get", "image": "i", "args": [source], "volumeMounts": mounts}, {"name": "proxy"}]
        spec = {"initContainers": first, "volumes": [{"name": "s", "emptyDir": {}}]}
        return written(args=["/m"], volumeMounts=mounts, env=[{"name": "V", "value": version}], spec=spec)

    pod, *_ = daemon_for(downloading("s3://a"))
    assert [(at["name"], at["args"]) for at in pod["initContainers"] if "args" in at] == [("get", ["s3://a"])]
    assert "proxy" not in [each["name"] for each in pod["initContainers"]]
    kinds = [("s3://a",), ("s3://a",), ("s3://b",), ("s3://a", "2")]
    assert len({admitted(downloading(*each)).asked.weights for each in kinds}) == 3


def of_kserve(uri=None, download="once", ignored=None):
    body = written(spec=platforms.inference_service(uri)["spec"])
    body["metadata"]["annotations"] = {"weightcache.io/download": download} if download else {}
    if ignored:
        body["spec"]["initContainers"][0]["env"].append({"name": IGNORED, "value": ignored})
    return body


@pytest.mark.parametrize("ignored", [None, "*.pth,*.md", '["*.pth", "*.md"]'])
def test_only_the_daemon_downloads_kserves_weights_with_its_keys_where_the_pod_says_once(ignored):
    given = copy.deepcopy((body := of_kserve(ignored=ignored))["spec"])
    pod, *_ = daemon_for(body)
    assert given["initContainers"][0].items() <= pod["initContainers"][0].items()
    assert all(each in pod["volumes"] for each in given["volumes"])
    patterns = json.loads(variables(body["spec"]["initContainers"][0])[IGNORED])
    weights = ["model.safetensors", "model-1-of-2.safetensors", "pytorch_model.bin"]
    needed = ["config.json", "tokenizer.model", "2_Dense/model.safetensors", "adapter_model.safetensors"]
    fetched = [name for name in (*weights, *needed, "a.pth") if not any(fnmatch(name, at) for at in patterns)]
    assert fetched == needed + ["a.pth"] * (not ignored)


@pytest.mark.parametrize(
    ("module", "is_fetched"), [("vllm.entrypoints.openai.api_server", True), ("sglang.launch_server", False)]
)
def test_mistrals_files_are_downloaded_for_vllm_which_knows_the_format_by_them(module, is_fetched):
    (body := of_kserve())["spec"]["containers"][0] |= {
        "command": ["python", "-m", module],
        "args": ["--model=/mnt/models"],
    }
    admitted(body)
    patterns = json.loads(variables(body["spec"]["initContainers"][0])[IGNORED])
    assert any(fnmatch("consolidated.safetensors", at) for at in patterns) != is_fetched


@pytest.mark.parametrize(
    ("download", "owner", "is_told"),
    [
        (None, following(), True),
        ("once", following(placement="Sidecar", gpuAccess="Auto"), False),
        ("once", following(model="s3://models/other"), False),
        ("once", cache(model="/mnt/models", engine={"name": "vllm", "image": "i"}), False),
    ],
)
def test_kserves_pod_keeps_its_download_unless_it_asks_and_its_daemon_has_the_same(download, owner, is_told):
    given = copy.deepcopy((body := of_kserve(download=download))["spec"]["initContainers"][0])
    said = admitted(body, owner).annotation("weightcache.io/changes") or ""
    assert (body["spec"]["initContainers"][0], "download: once" in said) == (given, is_told)


def test_a_typo_in_the_download_annotation_is_refused():
    with pytest.raises(UnwirableError, match="takes only once, not 'Once'"):
        admitted(of_kserve(download="Once"))


def test_another_uri_of_kserves_is_other_weights_and_the_annotation_is_not():
    pods = of_kserve(), of_kserve(download=None), *map(of_kserve, ("s3://b/v2", "oci://m:1", "oci://m:2"))
    first, same, *others = (admitted(each).asked.weights for each in pods)
    assert (same, len({first, *others})) == (first, 4)


def test_the_daemon_mounts_the_image_of_kserves_modelcar():
    pod, _, settings = daemon_for(of_kserve("oci://registry/qwen:1"))
    assert (settings.name, settings.model) == ("oci://registry/qwen:1", "/mnt/weightcache-model/models")
    assert {"name": "weightcache-model", "image": {"reference": "registry/qwen:1"}} in pod["volumes"]
    (body := of_kserve("oci://registry/qwen:1"))["spec"]["containers"][0]["args"][2] += "-draft"
    with pytest.raises(UnwirableError, match="no other pod can read"):
        admitted(body)


def test_a_leader_worker_set_gives_the_number_of_nodes_and_is_restarted_in_both_templates():
    script = (
        'exec vllm serve /m -pp 2 --nnodes 2 --node-rank "$LWS_WORKER_INDEX" --master-addr $A --port 1 $role'
    )
    body = written(command=["sh", "-c"], args=[script])
    body["metadata"]["labels"] |= {f"{LWS}/name": "large", f"{LWS}/worker-index": "0"}
    body["metadata"]["annotations"] = {f"{LWS}/size": "2"}
    _, keeper, settings = daemon_for(body, following(targetRef={"kind": "LeaderWorkerSet", "name": "large"}))
    assert (keeper["args"][0], settings.engine_args) == (
        "--nodes=2",
        ("-pp", "2", "--tensor-parallel-size=1"),
    )
    templates = {"leaderTemplate": {"spec": {}}, "workerTemplate": {"spec": {}}}
    patch = restart_patch({"spec": {"leaderWorkerTemplate": {"size": 2, **templates}}}, "mark")
    assert patch["spec"]["leaderWorkerTemplate"].keys() == templates.keys()


@pytest.mark.parametrize(
    ("container", "why"),
    [
        ({"command": ["python3", "serve.py"]}, "shows vLLM or SGLang"),
        ({"args": ["$(UNSET)"]}, "no hub name or path"),
        ({"args": ["az://bucket/llama"]}, "no hub name or path"),
        ({"args": ["--config=/etc/vllm.yaml"]}, "no hub name or path"),
        ({"args": ["org/llama", "--dtype=$(UNSET)"]}, "--dtype decides the weights"),
        (
            {"args": ["/scratch/m"], "volumeMounts": [{"name": "s", "mountPath": "/scratch"}]},
            "no other pod can read",
        ),
        ({"resources": {"limits": {"amd.com/gpu": "1"}}}, "can share no other device"),
        ({"resources": {"claims": [{"name": "gpu"}]}}, "ask for GPUs with nvidia.com/gpu"),
    ],
)
def test_what_cannot_be_followed_is_refused(container, why):
    with pytest.raises(UnwirableError, match=why):
        admitted(written(spec={"volumes": [{"name": "s", "emptyDir": {}}]}, **container))


def test_a_typo_in_the_target_is_reported_and_keeps_no_pod_from_being_replaced():
    typo, old = following(targetRef=WEB | {"name": "wbe"}), admitted(written(), serves_on=0)
    seen = replace(seeing([old], [old]), cache=typo, target=None)
    said = conditions(seen)["Degraded"]
    assert (steps(seen), said.status, said.reason) == ([], "True", "WrongTarget")
    assert steps(replace(seen, cache=following(targetRef=WEB | {"name": "wbe"}, autotune="Off"))) == []
    seen = later(later(seen, engines=()), 9)
    assert steps(seen) == []
    assert steps(later(seen, engines=(admitted(written("b"), typo),))) == [(Bind, "b", 0)]


def test_the_name_of_an_auto_cache_fits_in_a_label_and_is_its_own():
    names = {auto_name(Workload(kind="StatefulSet", name=f"{'a' * 45}.{'b' * 30}{end}")) for end in "12"}
    assert [len(each) for each in names] == [62, 62]


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"args": ["org/llama", "--max-num-seqs=4"], "env": [{"name": "TZ", "value": "UTC"}]}, True),
        ({"resources": {"limits": {"nvidia.com/gpu": "1", "memory": "1Gi"}}}, True),
        ({"args": ["org/other"]}, False),
        ({"args": ["org/llama", "--revision=v2"]}, False),
        ({"args": ["org/llama", "--dtype=half"]}, False),
        ({"args": ["org/llama", "-sc", "{}"]}, False),
        ({"image": "vllm/vllm-openai:2"}, False),
        ({"envFrom": [{"configMapRef": {"name": "a"}}]}, False),
        ({"env": [{"name": "VLLM_ATTENTION_BACKEND", "value": "A"}]}, False),
        ({"resources": {"limits": {"nvidia.com/gpu": "2"}}}, False),
    ],
)
def test_a_new_template_takes_an_idle_replica_only_if_it_has_the_same_weights(change, is_same):
    seen = seeing([admitted(written(revision=2, **change))], [admitted(written())])
    assert steps(seen) == [(Bind, "a", 0) if is_same else (Create, "llama-daemon-1")]


def test_each_pod_gets_a_replica_and_one_that_is_pending_is_not_made_twice():
    engines = [admitted(written(name)) for name in "abc"]
    assert steps(seeing(engines)) == [(Create, f"llama-daemon-{index}") for index in range(3)]
    seen = seeing(engines, *[[engines[0]]] * 3)
    assert steps(replace(seen, replicas=tuple(map(unplaced, seen.replicas)))) == []


@pytest.mark.parametrize("stage", ["Failed", "Loading"])
def test_a_template_that_may_mend_an_unproven_replica_gets_its_own(stage):
    broken, mended = (
        admitted(written("a")),
        admitted(written("b", 2, env=[{"name": "HF_TOKEN", "value": "t"}])),
    )
    assert steps(seeing([broken, mended], [broken, stage])) == [(Create, "llama-daemon-1"), (Bind, "a", 0)]


def test_an_idle_replica_stays_for_its_time_unless_its_gpu_is_needed():
    pod, gone = admitted(written()), [(Delete, "llama-daemon-0")]
    seen = later(seeing([], [pod], owner=following(retainSeconds=60)))
    assert (steps(later(seen, 59)), steps(later(seen, 60))) == ([], gone)
    assert steps(replace(seen, target={"spec": {"template": {"spec": {}}}})) == gone
    other = admitted(written("b", 2, args=["org/other"]))
    seen = seeing([other], [pod], [other])
    assert steps(replace(seen, replicas=(seen.replicas[0], unplaced(seen.replicas[1])))) == gone


def test_a_replica_is_idle_only_once_its_engine_has_ended():
    (pod := admitted(written(), serves_on=0)).body["metadata"] |= GOING
    seen = later(later(seeing([pod], [pod], owner=following(retainSeconds=0))), 999)
    assert steps(seen) == []
    seen = later(later(seen, engines=()))
    assert (steps(later(seen, 9)), steps(later(seen, 10))) == ([], [(Delete, "llama-daemon-0")])


def test_the_last_sound_replica_outlasts_a_typo_and_a_gap_between_two_pods():
    pod, typo = admitted(written(), serves_on=0), following(podTemplate={"nodeSelector": {"pool": "gpuu"}})
    seen = later(later(later(replace(seeing([pod], [pod]), cache=typo), engines=())), 599)
    assert steps(seen) == []
    assert (Bind, "b", 0) in steps(later(seen, engines=(admitted(written("b"), typo),)))
    assert steps(later(seen, 1)) == [(Delete, "llama-daemon-0")]


def test_a_change_of_the_caches_own_spec_is_proved_on_one_replica_first():
    engines = [admitted(written(name), serves_on=index) for index, name in enumerate("ab")]
    changed = following(autotune="Off")
    seen = replace(seeing(engines, *([each] for each in engines)), cache=changed)
    assert steps(seen) == [(Create, "llama-daemon-2")]
    for stage, expected in (("Failed", []), ("Ready", [(Restart, "web")])):
        trial = replica(changed, 2, stage, ["GPU"], asked=engines[0].asked)
        assert steps(later(later(seen, replicas=(*seen.replicas, trial)), 999)) == expected
    refused = replica(
        changed,
        2,
        None,
        status={"phase": "Failed"},
        asked=engines[0].asked,
        creationTimestamp=NOW.isoformat(),
    )
    assert steps(later(seen, replicas=(*seen.replicas, refused))) == []


@pytest.mark.parametrize("change", [{"model": "hf://org/typo"}, {"engine": {"image": "vllm/vllm-openai:2"}}])
def test_a_spec_that_the_pods_might_miss_makes_no_replica_and_restarts_nothing(change):
    pod = admitted(written(), serves_on=0)
    seen = replace(seeing([pod], [pod]), cache=following(**change))
    assert steps(seen) == []
    assert "you to update or restart" in conditions(seen)["UpToDate"].message


def test_adding_or_removing_the_target_stops_no_engine():
    engines = [admitted(written(name), serves_on=index) for index, name in enumerate("abc")]
    explicit = cache(gpus=1, gpuAccess="DevicePlugin", engine={"name": "vllm", "image": "vllm/vllm-openai:1"})
    seen = replace(seeing(engines, *([each] for each in engines)), cache=explicit)
    assert steps(seen) == [(Create, "llama-daemon-3")]
    seen = snapshot(
        following(), [replica(explicit, gpus=["GPU"])], [admitted(written(), explicit, serves_on=0)]
    )
    assert steps(seen) == []


def test_a_new_replica_goes_where_its_claim_is_or_else_has_that_let_go():
    def with_a_claim(name, revision):
        volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "hub"}}]
        mounts = [{"name": "v", "mountPath": "/hub"}]
        return written(
            name, revision, {"volumes": volumes}, image=f"vllm-openai:{revision}", volumeMounts=mounts
        )

    old, new = admitted(with_a_claim("a", 1), serves_on=0), admitted(with_a_claim("b", 2))
    (made,) = (each.body for each in of_kind(Create, seeing([old, new], [old])))
    assert "node0" in str(made["spec"]["affinity"]["nodeAffinity"])
    seen = seeing([new], [old], [new, None])
    assert steps(seen) == []
    del seen.replicas[1].body["status"]["podIP"]
    assert steps(seen) == [(Delete, "llama-daemon-0")]


@pytest.mark.parametrize(
    ("access", "resources", "placement"),
    [
        (None, {}, "Pod"),
        (Access.SAME_CONTAINER, {}, "Sidecar"),
        (Access.SAME_CONTAINER, {"resources": {}}, "Pod"),
        (Access.SAME_CONTAINER, {"image": "mirror/llm:1", "args": ["--model", "org/llama"]}, "Pod"),
    ],
)
def test_auto_puts_the_keeper_beside_the_engine_only_where_pods_cannot_share_its_gpu(
    access, resources, placement
):
    metadata = {"namespace": "team", "name": "web", "uid": "web"}
    body = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata}
    (made,) = decide_auto(snapshot(None, [], [admitted(written(**resources))], access=access, target=body))
    assert made.body["spec"]["placement"] == placement


@pytest.mark.parametrize(("limit", "expected"), [("32Gi", "17664Mi"), ("16Gi", "16384Mi")])
def test_the_builders_share_never_keeps_parked_weights_from_being_requested(limit, expected):
    owner = following(residency={"parking": True})
    asked = admitted(written(resources={"limits": {"nvidia.com/gpu": "1", "memory": limit}}), owner).asked
    wiring = Wiring.of(asked.completing(owner.spec), Access.DEVICE_PLUGIN)
    made = daemon_pod(owner, 0, wiring, "operator", NOW, host_bytes=14 << 30, asked=asked)
    assert made["spec"]["containers"][0]["resources"]["requests"]["memory"] == expected


def test_a_keeper_in_a_targets_pod_runs_that_pods_model_until_the_cache_itself_changes():
    owner = following(gpuAccess="Auto", placement="Sidecar")
    pods = [admitted(written(name, at, args=[f"org/{name}"]), owner, 0) for at, name in enumerate("ab")]
    for pod in pods:
        pod.body["metadata"]["annotations"]["weightcache.io/daemon-uid"] = pod.uid
        (container,) = pod.body["spec"]["containers"]
        assert f"--serve=hf://org/{pod.name}" in container["command"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    seen = snapshot(owner, [Replica(each.body) for each in pods], pods, access=Access.SAME_CONTAINER)
    assert len(seen.current_replicas) == 2
    changed = following(gpuAccess="Auto", placement="Sidecar", autotune="Off")
    assert replace(seen, cache=changed).current_replicas == []
