"""Models in a real S3 server. Cloud Storage and the clouds' identities are stand-ins before that server."""

import json
import os
import random
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from safetensors.torch import save

import weightcache
from tests.support.processes import assert_one_line_failure, cli, eventually, with_tmpfs
from tests.support.store import KEYS, TOKEN, Relay, store_in, without_cloud
from tools.sandbox import CannotRunError
from weightcache.engines.options import Options
from weightcache.engines.sglang.flags import SGLANG
from weightcache.errors import CacheMissError, WeightCacheError
from weightcache.protocol.status import condition
from weightcache_daemon.builder.sources.stores.download import PIECE_BYTES
from weightcache_daemon.builder.sources.stores.snapshot import snapshot_of
from weightcache_daemon.settings import Settings

pytestmark = pytest.mark.xdist_group("one store")
MIB = 1 << 20
TINY = save({"weight": torch.arange(4)})
FIRST_PIECE = f"bytes=0-{PIECE_BYTES - 1}"


@pytest.fixture(scope="module", autouse=True)
def no_cloud():
    with mock.patch.dict(os.environ, without_cloud(), clear=True):
        yield


@pytest.fixture(scope="module")
def large():
    """Of three pieces."""
    values = bytearray(random.Random(0).randbytes(2 * PIECE_BYTES + MIB))
    return save({"weight": torch.frombuffer(values, dtype=torch.uint8)})


@pytest.fixture(scope="module")
def store(no_cloud, tmp_path_factory, unavailable, small_llama, large):
    try:
        with store_in(tmp_path_factory.mktemp("store")) as store:
            for path in small_llama.iterdir():
                store.put(f"llama/{path.name}", path.read_bytes())
            store.put("large/model.safetensors", large, parts=[8 * MIB] * 8)
            for bucket in ("models", "public"):
                store.put("tiny/model.safetensors", TINY, bucket)
            yield store
    except CannotRunError as error:
        unavailable(str(error))


@pytest.fixture
def relay(store):
    with Relay(store) as relay:
        yield relay
        relay.shutdown()


@pytest.fixture
def fetch(cache_dir):
    """What a builder does, with no keeper."""

    def fetch(url, env, every_file=False, **settings):
        with mock.patch.dict(os.environ, env):
            return snapshot_of(
                Settings(url, **settings), every_file, cache_dir, lambda **news: fetch.news.append(news)
            )

    fetch.news = []
    return fetch


def failure(fetch, *arguments, **settings):
    with pytest.raises(WeightCacheError) as caught:
        fetch(*arguments, **settings)
    return f"{caught.value.reason}: {caught.value}"


def weights_in(folder):
    return (folder / "model.safetensors").read_bytes()


def test_an_engine_with_no_key_attaches_by_the_url(serve, store, socket_dir, small_llama):
    from transformers import AutoModelForCausalLM

    keeper = serve("s3://models/llama/", env=store.env).ready()
    assert keeper.status().config.model == "s3://models/llama/"
    model = weightcache.from_pretrained(AutoModelForCausalLM, "s3://models/llama", socket_dir=socket_dir)
    prompt = torch.tensor([[1, 2, 3]])
    assert torch.equal(model(prompt).logits, AutoModelForCausalLM.from_pretrained(small_llama)(prompt).logits)
    with pytest.raises(CacheMissError, match="wanted s3://models/other"):
        weightcache.from_pretrained(AutoModelForCausalLM, "s3://models/other", socket_dir=socket_dir)


def test_a_reload_takes_a_replaced_object_and_frees_the_old_one(serve, store, socket_dir, cache_dir):
    store.put("moving/model.safetensors", TINY)
    keeper = serve("s3://models/moving", env=store.env).ready()
    store.put("moving/model.safetensors", new := save({"weight": torch.ones(2)}))
    assert keeper.command("reload").returncode == 0
    cache = weightcache.attach(socket_dir=socket_dir)
    assert cache.tensors["weight"].tolist() == [1, 1]
    assert [each.read_bytes() for each in cache_dir.glob("downloads/*/[!.]*")] == [new]


def test_a_new_keeper_takes_the_weights_back_with_the_store_gone(serve, store, engine):
    first = serve("s3://models/tiny", env=store.env).ready()
    engine().run("cache = weightcache.attach()")
    first.process.kill()
    first.finished()
    second = serve("s3://models/tiny", env={**KEYS, "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}).ready()
    assert "Downloading" not in [each.stage for each in second.status().stage_times]


def test_a_launched_server_gets_a_folder_with_the_config(serve, store, socket_dir, tmp_path, small_llama):
    serve(url := "s3://models/llama", "--engine=safetensors", env=store.env).ready()
    (program := tmp_path / "sglang").write_text(f"#!{sys.executable}\nimport sys; print(*sys.argv[2:])")
    program.chmod(0o755)
    (config := tmp_path / "config.yaml").write_text(f"model-path: {url}\n")
    for words, name in [
        ([url], url),
        ([f"--model-path={url}/", "--served-model-name=own"], "own"),
        (["--config", config], url),
    ]:
        given = cli("launch", "--socket-dir", socket_dir, "--", program, "serve", *words).stdout.split()
        options = Options.parse(SGLANG, given)
        copy = Path(options.get("--model"), "config.json")
        assert (copy.read_bytes(), copy.is_symlink()) == ((small_llama / "config.json").read_bytes(), False)
        assert options.get("--served-model-name") == name


def test_a_download_shows_its_progress_and_resumes_after_a_kill(serve, relay, large, socket_dir):
    freed = threading.Event()

    def hold_the_first(span, body):
        if span == FIRST_PIECE:
            freed.wait(120)
        return body

    relay.edit = hold_the_first
    keeper = serve("s3://models/large", env=relay.env)
    # Only a parallel download gets past the first piece.
    eventually(lambda: keeper.status().progress.done_bytes == len(large) - PIECE_BYTES)
    assert condition(keeper.status(), "Ready").message.endswith("Downloading, at 50% of 65.0MiB")
    assert "Downloading (33.0MiB of 65.0MiB)" in keeper.command("status").stdout
    keeper.process.kill()
    keeper.finished()
    freed.set()
    relay.ranges.clear()
    serve("s3://models/large", env=relay.env).ready()
    assert relay.ranges == [FIRST_PIECE]
    cache = weightcache.attach(socket_dir=socket_dir)
    assert large.endswith(cache.tensors["weight"].numpy().tobytes())


def test_a_piece_that_the_disk_lost_is_fetched_again(fetch, relay, large, cache_dir):
    relay.edit = lambda span, body: body[:-1] if span == FIRST_PIECE else body
    assert failure(fetch, "s3://models/large", relay.env).startswith("DownloadFailed")
    assert relay.ranges.count(FIRST_PIECE) == 3
    (partial,) = cache_dir.glob("downloads/*/*.partial")
    os.truncate(partial, 2 * PIECE_BYTES + 1)
    relay.edit, relay.ranges = lambda span, body: body, []
    assert weights_in(fetch("s3://models/large", relay.env)) == large
    assert sorted(relay.ranges) == [FIRST_PIECE, f"bytes={2 * PIECE_BYTES}-{len(large) - 1}"]


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("s3", {}),
        ("s3", {"parts": [5 * MIB] * 2}),
        ("s3", {"parts": [5 * MIB, 6 * MIB]}),
        ("s3", {"ServerSideEncryption": "AES256"}),
        ("s3", {"ServerSideEncryption": "AES256", "parts": [5 * MIB]}),
        ("gs", {"ServerSideEncryption": "aws:kms"}),  # so that only its CRC32C can tell
    ],
)
def test_one_wrong_bit_is_found_and_not_kept(fetch, store, relay, large, scheme, options):
    store.put("checked/model.safetensors", content := large[: 12 * MIB], "public", **options)
    relay.is_gcs, relay.authorization, url = scheme == "gs", None, f"{scheme}://public/checked"
    relay.edit = lambda span, body: body[:-1] + bytes([body[-1] ^ 1]) if span else body
    assert "checked/model.safetensors did not arrive with the store's checksum" in failure(
        fetch, url, relay.env
    )
    relay.edit = lambda span, body: body
    assert weights_in(fetch(url, relay.env)) == content


def test_an_object_with_no_checksum_is_taken_with_a_note(fetch, store):
    store.put("kms/model.safetensors", TINY, ServerSideEncryption="aws:kms")
    assert weights_in(fetch("s3://models/kms", store.env)) == TINY
    assert any("only its size is checked" in each.get("note", "") for each in fetch.news)


def test_checksums_can_be_turned_off(fetch, relay):
    relay.edit = lambda span, body: bytes(len(body)) if span else body
    folder = fetch("s3://models/tiny", relay.env | {"WEIGHTCACHE_STORE_CHECKSUMS": "off"})
    assert weights_in(folder) == bytes(len(TINY))


def test_an_object_that_is_replaced_after_the_listing_is_not_taken(fetch, store, relay):
    def replace_it(span, body):
        store.put("raced/model.safetensors", TINY[::-1])
        return body

    store.put("raced/model.safetensors", TINY)
    relay.edit = replace_it
    assert "an object was replaced meanwhile" in failure(fetch, "s3://models/raced", relay.env)


def test_only_what_a_load_reads_is_fetched_and_only_once(fetch, store, relay):
    index = json.dumps({"weight_map": {"weight": "a b+c.safetensors"}}).encode()
    wanted = {"a b+c.safetensors": TINY, "model.safetensors.index.json": index, "empty.txt": b""}
    wanted["1_Pooling/config.json"] = b"{}"
    others = ("other.safetensors", "pytorch_model.bin", "original/params.json", "../mixed-2/config.json")
    for name, content in (wanted | dict.fromkeys(others, TINY)).items():
        store.put(os.path.normpath(f"mixed/{name}"), content)
    folder = fetch("s3://models/mixed", relay.env)
    found = {str(at.relative_to(folder)): at.read_bytes() for at in folder.rglob("[!.]*") if at.is_file()}
    assert (found, len(relay.ranges)) == (wanted, 3)
    assert fetch("s3://models/mixed", relay.env) == folder
    assert (fetch("s3://models/mixed", relay.env, every_file=True) / "other.safetensors").exists()
    assert len(relay.ranges) == 4


def test_a_dense_layer_is_fetched_whatever_its_size(fetch, store):
    for name in ("model.safetensors", "2_Dense/model.safetensors", "notes.txt"):
        store.put(f"embedder/{name}", TINY if name == "model.safetensors" else bytes(65 << 20))
    folder = fetch("s3://models/embedder", store.env)
    assert (folder / "2_Dense/model.safetensors").stat().st_size == 65 << 20
    assert not (folder / "notes.txt").exists()


def test_a_url_can_name_one_file_or_have_a_subfolder(fetch, store):
    assert fetch("s3://models/tiny/model.safetensors", store.env).read_bytes() == TINY
    assert weights_in(fetch("s3://models", store.env, subfolder="tiny")) == TINY


@pytest.mark.parametrize(
    ("url", "env", "message"),
    [
        ("s3://nothing/tiny", {}, "ModelNotFound: the store has no such bucket"),
        ("s3://models/tin", {}, "ModelNotFound: the bucket has no object under s3://models/tin/"),
        ("s3://models/tiny/b.safetensors", {}, "ModelNotFound: the store has no such object"),
        ("s3://models", {}, "ModelNotFound: s3://models has no .safetensors file"),
        ("s3://models/holed", {}, "ModelNotFound: s3://models/holed/b.safetensors is missing"),
        ("s3://models/a/../tiny", {}, "InvalidSettings: s3://models/a/../tiny must be"),
        ("s3://models/tiny", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "KeyRefused: .*SignatureDoesNotMatch"),
        ("s3://models/tiny", dict.fromkeys(KEYS, ""), "KeyRefused: .*Unable to locate credentials"),
        ("s3://models/tiny", {"awsAnonymousCredential": "true"}, "KeyRefused: .*AccessDenied"),
        ("gs://models/tiny", {}, "KeyRefused: .*GOOGLE_APPLICATION_CREDENTIALS"),
        (
            "gs://public/tiny",
            {"GOOGLE_APPLICATION_CREDENTIALS": "/none"},
            "KeyRefused: .*/none was not found",
        ),
        ("s3://models/tiny", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "DownloadFailed: .*127.0.0.1:1"),
    ],
)
def test_each_failure_has_its_own_message(fetch, store, relay, url, env, message):
    store.put("holed/model.safetensors.index.json", b'{"weight_map": {"weight": "b.safetensors"}}')
    assert re.match(message, failure(fetch, url, relay.env | env))


@pytest.mark.parametrize("key", ["tiny/../../a.json", "tiny//tmp/a.json", "elsewhere/a.json"])
def test_a_key_that_leaves_its_folder_is_refused(fetch, relay, key):
    """MinIO stores no such key, though S3 does."""
    relay.edit = lambda span, body: body.replace(b"tiny/model.safetensors", key.encode())
    assert "leaves the model's folder" in failure(fetch, "s3://models/tiny", relay.env)
    assert relay.ranges == []


@pytest.mark.parametrize("limit", ["size=1m", "nr_inodes=4"])
def test_a_full_disk_is_named(serve, store, as_root, tmp_path, limit):
    env = store.env | {"WEIGHTCACHE_DOWNLOAD_DIR": str(tmp_path)}
    done = serve("s3://models/large", env=env, prefix=with_tmpfs(tmp_path, limit)).finished()
    assert_one_line_failure(done, "DiskFull", "the disk has no room for s3://models/large")


def test_kserves_variables_and_anonymous_access(fetch, store):
    env = {"S3_ENDPOINT": store.address, "S3_USE_HTTPS": "0", "awsAnonymousCredential": "True"}
    assert weights_in(fetch("s3://public/tiny", env)) == TINY


@pytest.mark.parametrize("kind", ["IRSA", "Pod Identity"])
def test_an_aws_pods_identity_needs_no_key(fetch, relay, tmp_path, kind):
    (token := tmp_path / "token").write_text(TOKEN)
    env = {
        "IRSA": {"AWS_ROLE_ARN": "arn:aws:iam::0:role/reader", "AWS_WEB_IDENTITY_TOKEN_FILE": str(token)},
        "Pod Identity": {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{relay.url}/pod-identity",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(token),
        },
    }[kind]
    assert weights_in(fetch("s3://models/tiny", env | {"AWS_ENDPOINT_URL": relay.url})) == TINY


def test_a_google_service_accounts_key_is_used(fetch, relay, tmp_path):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    key = rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()
    account = dict(type="service_account", project_id="p", client_email="pod@example.com", private_key=key)
    (file := tmp_path / "key.json").write_text(json.dumps(account | {"token_uri": f"{relay.url}/token"}))
    relay.is_gcs = True
    assert failure(fetch, "gs://public/tiny", relay.env).startswith("KeyRefused")
    assert (
        weights_in(fetch("gs://public/tiny", relay.env | {"GOOGLE_APPLICATION_CREDENTIALS": str(file)}))
        == TINY
    )


def test_a_gke_pods_identity_needs_no_key(serve, relay, socket_dir):
    relay.is_gcs = True
    env = {"NO_GCE_CHECK": "false", "GCE_METADATA_HOST": relay.address, "GCE_METADATA_IP": relay.address}
    serve("gs://public/tiny", env=relay.env | env).ready()
    cache = weightcache.attach(socket_dir=socket_dir)
    assert cache.tensors["weight"].tolist() == [0, 1, 2, 3]
