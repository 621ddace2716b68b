"""A cache whose model is in a real S3 server, which runs beside the API server."""

import os
from unittest import mock

import torch
from safetensors.torch import save

from tests.e2e.objects import await_reason, change, name_of, serving, tiny_example
from tests.support.store import KEYS, NO_CLOUD, server, store_in, without_cloud

ADDRESS = "10.200.0.1:9000"  # on the local cluster's own bridge
READ = """
import pathlib, weightcache
cache = weightcache.attach()
folder = pathlib.Path(cache.manifest.fingerprint.source.path.decode())
print(bytes(cache.tensors["weight"]), (folder / "tokenizer.json").read_text())
"""


def test_a_secret_gives_the_daemon_alone_its_keys_and_the_engine_gets_the_small_files(
    local, namespace, tmp_path
):
    with mock.patch.dict(os.environ, without_cloud(), clear=True), store_in(tmp_path) as store:
        store.put("a/model.safetensors", save({"weight": torch.full([4], 97, dtype=torch.uint8)}))
        store.put("a/tokenizer.json", b"{}")
    cluster = namespace("restricted")
    variables = {**NO_CLOUD, "S3_ENDPOINT": ADDRESS, "S3_USE_HTTPS": "0"}
    cache, deployment = tiny_example(
        cluster,
        model="s3://models/a",
        podTemplate={"env": [{"name": name, "value": value} for name, value in variables.items()]},
    )
    with server(tmp_path, ADDRESS, cluster.launcher):
        cluster.apply(cache, deployment)
        assert "hub.storeSecret" in await_reason(cluster, "smollm", "Ready", "KeyRefused")["message"]
        keys = (f"--from-literal={name}={value}" for name, value in KEYS.items())
        cluster.kubectl("create", "secret", "generic", "store", *keys)
        change(cluster, "weightcache/smollm", hub={"storeSecret": "store"})
        (engine,) = serving(cluster)
    assert cluster.execute(name_of(engine), "python3", "-c", READ) == "b'aaaa' {}\n"
    assert "AWS_" not in cluster.execute(name_of(engine), "env")
    assert KEYS["AWS_SECRET_ACCESS_KEY"] not in cluster.kubectl("get", "pods,weightcaches", "-o", "yaml")
