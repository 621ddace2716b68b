"""`weightcache doctor`, against each fault that it names. Where there is no GPU, its driver is a stand-in."""

import json
import os
import re
import shutil
import signal
import subprocess
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import torch

import weightcache
from tests.support.models import save_constant, save_sparse
from tests.support.pauses import python_path
from tests.support.processes import CLI, assert_one_line_failure, eventually, python
from tests.support.residency import any_gpu
from tests.support.transports import every_transport

GPUS = [f"GPU-00000000-0000-0000-0000-00000000000{index}" for index in range(2)]

IN_A_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
# Another user may be unable to read this checkout, so a first run imports everything.
AS_USER = """
    import contextlib, io, os, sys
    from weightcache_daemon.cli.main import main
    with contextlib.redirect_stdout(io.StringIO()):
        main(sys.argv[2:])
    os.setgroups([]), os.setgid(2001), os.setuid(int(sys.argv[1]))
    sys.exit(main(sys.argv[2:]))
"""
IMPATIENT = "from weightcache.client import rpc; rpc._CALL_SECONDS = 1; import weightcache_daemon.__main__"


class Report:
    def __init__(self, done):
        assert done.stdout, done.stderr
        said = json.loads(done.stdout)
        assert done.returncode == (0 if said["healthy"] else 1)
        self.healthy, self.findings = said["healthy"], said["findings"]

    def verdicts(self):
        return [(each["check"], each["verdict"]) for each in self.findings]

    def assert_has(self, check, detail, remedy="", verdict="failed"):
        (found,) = (each for each in self.findings if (each["check"], each["verdict"]) == (check, verdict))
        assert detail in found["detail"]
        assert remedy in found["remedy"]
        assert self.healthy == (verdict != "failed")


@pytest.fixture
def doctor(socket_dir, monkeypatch):
    monkeypatch.delenv(*IN_A_POD, raising=False)

    def run(*flags, folder=socket_dir, env=None, program=CLI, prefix=()):
        words = [*prefix, *program, "doctor", "--json", "--socket-dir", folder, *flags]
        env = os.environ | (env or {})
        return Report(subprocess.run([*map(str, words)], env=env, capture_output=True, text=True))

    return run


@pytest.fixture
def file(tmp_path, socket_dir):
    socket_dir.chmod(0o755)
    return save_constant(tmp_path / "model.safetensors", 1)


@pytest.fixture
def stand_in_driver(tmp_path):
    """The environment of a process that sees this one of two GPUs."""
    (package := tmp_path / "site/cuda/bindings").mkdir(parents=True)
    for folder in (package, package.parent):
        (folder / "__init__.py").touch()
    shutil.copy(Path(__file__).parents[1] / "e2e/stand_in_gpu/driver.py", package)
    path = python_path(tmp_path / "site")
    return lambda index: {"PYTHONPATH": path, "NVIDIA_VISIBLE_DEVICES": GPUS[index]}


def _without(package):
    return python(f"import sys; sys.modules[{package!r}] = None; import weightcache_daemon.__main__")


def _installed(folder, name, version):
    record = folder / f"{name}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return {"PYTHONPATH": python_path(folder)}


@every_transport
def test_it_maps_every_shard_and_leaves_no_trace(serve, doctor, assorted_file, assorted, file, transport):
    keeper = serve(assorted_file, f"--component=draft={file}", transport=transport).ready()
    report = doctor()
    assert {verdict for _, verdict in report.verdicts()} <= {"ok", "warning"}
    assert [each["detail"].partition(" on ")[0] for each in report.findings[-4:]] == [
        "model rank 0: 12.0MiB mapped and read, and the digests match",
        f"model rank 0: {len(assorted)} tensors",
        "draft rank 0: 512B mapped and read, and the digests match",
        "draft rank 0: 1 tensors",
    ]
    eventually(lambda: keeper.status().leases == 0)
    assert not keeper.status().tallies

    doctor("--component=draft", "--rank=0").assert_has("mapping", "draft rank 0", verdict="ok")
    for flags in ([], ["--json"]):
        failed = keeper.command("doctor", "--rank=1", *flags)
        assert_one_line_failure(failed, "InvalidSettings", "the keeper has model rank 0, draft rank 0")
    assert not Report(failed).healthy
    assert "match nothing" in json.loads(failed.stdout)["error"]


def test_a_person_reads_the_fault_and_then_the_remedy(socket_dir):
    done = subprocess.run([*CLI, "doctor", "--socket-dir", socket_dir], capture_output=True, text=True)
    fault, remedy = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (1, "")
    assert fault == f"FAILED   socket      {socket_dir} has no socket"
    assert remedy.startswith("         to mend     ")


class TestSocket:
    def test_none_is_set(self, doctor):
        doctor(folder="").assert_has("socket", "no socket folder is set", "--socket-dir")
        doctor(folder="", env=IN_A_POD).assert_has("socket", "is set", "label weightcache.io/cache")

    def test_a_folder_that_cannot_have_one(self, doctor, socket_dir, file):
        doctor(folder=socket_dir / "typo").assert_has("socket", "there is no folder", "`weightcache serve`")
        doctor(folder=file).assert_has("socket", "there is no folder", "`weightcache serve`")

    def test_a_keeper_that_hangs_and_is_then_killed(self, serve, doctor, file):
        keeper = serve(file).ready()
        doctor(folder=keeper.folder / "keeper.sock").assert_has("socket", "is a socket", "give its folder")
        keeper.process.send_signal(signal.SIGSTOP)
        doctor(program=python(IMPATIENT)).assert_has("socket", "does not answer", "restart")
        keeper.stop(signal.SIGKILL)
        doctor().assert_has("socket", "its keeper was killed", "start `weightcache serve` again")


class TestKeeper:
    def test_one_that_still_loads(self, doctor, stalled_keeper):
        doctor().assert_has("keeper", "still in stage Starting", "weightcache status --wait")

    def test_one_that_has_failed(self, serve, doctor, tmp_path):
        keeper = serve(tmp_path / "nothing", "--linger=600")
        eventually(lambda: keeper.status().stage == "Failed")
        doctor().assert_has("keeper", "ModelNotFound", "log")

    def test_one_that_engines_have_missed(self, serve, doctor, file):
        keeper = serve(file).ready()
        with pytest.raises(weightcache.CacheMissError):
            weightcache.attach(keeper.folder, wanted=weightcache.Wanted(dtype="int8"))
        eventually(lambda: keeper.status().tallies)
        doctor().assert_has("misses", "1 miss (OtherWeights)", f"ask for {file}", verdict="warning")
        assert "Attaches:  1 miss (OtherWeights)" in keeper.command("status").stdout
        counted = json.loads(keeper.command("status", "--json").stdout)["attaches"]
        assert counted == [{"result": "miss", "reason": "OtherWeights", "count": 1}]

    def test_one_whose_checkpoint_has_been_damaged_or_whose_weights_were_released(self, serve, doctor, file):
        keeper, whole = serve(file).ready(), file.read_bytes()
        file.write_bytes(whole[:-1])
        doctor().assert_has("keeper", "is truncated", "run `weightcache reload`; the keeper's log")
        file.write_bytes(whole)
        assert keeper.command("reload").returncode == 0
        assert doctor().healthy
        weightcache.attach(keeper.folder, mode="copy", release=True)
        doctor().assert_has("keeper", "`weightcache reload` loads them again")


@pytest.mark.usefixtures("as_root")
class TestUser:
    def test_one_who_is_refused_by_the_socket_or_the_keeper_gets_in_by_the_remedy(self, serve, doctor, file):
        program, refusal = python(AS_USER, 1001), "runs as uid 0, and does not let uid 1001"
        for flags in ([], ["--allow-uid=1002"]):
            keeper = serve(file, *flags).ready()
            doctor(program=program).assert_has("user", refusal, "--allow-uid 1001")
            keeper.stop()
        serve(file, "--allow-uid", 1001).ready()
        doctor(program=program).assert_has("mapping", "the digests match", verdict="ok")

    def test_a_folder_that_is_closed(self, serve, doctor, file, socket_dir):
        serve(file, "--any-user").ready()
        socket_dir.chmod(0o700)
        doctor(program=python(AS_USER, 1001)).assert_has("user", "may not look into", "search permission")


class TestVersion:
    def test_another_release_that_still_works(self, serve, doctor, file, tmp_path):
        keeper = serve(file, env=_installed(tmp_path / "site", "weightcache", "9.0")).ready()
        report = doctor()
        report.assert_has("version", "and the keeper 9.0", "install one release", verdict="warning")
        assert ("mapping", "ok") in report.verdicts()
        assert json.loads(keeper.command("status", "--json").stdout)["version"] == "9.0"

    @pytest.mark.parametrize(
        ("module", "name", "said"),
        [
            ("framing.py", "LEASE_VERSION", "lease version 99 and this loader 1"),
            ("manifest.py", "MANIFEST_VERSION", "manifest has version 99"),
        ],
    )
    def test_a_release_with_another_format(self, serve, doctor, file, tmp_path, module, name, said):
        copy = shutil.copytree(Path(weightcache.__file__).parent, tmp_path / "site/weightcache")
        source = copy / "protocol" / module
        source.write_text(re.sub(rf"(?m)^{name} = \d+", f"{name} = 99", source.read_text()))
        serve(file, env={"PYTHONPATH": python_path(copy.parent)}).ready()
        doctor().assert_has("version", said, "install one release")

    def test_another_transformers(self, llama_keeper, doctor, tmp_path):
        doctor, theirs = partial(doctor, folder=llama_keeper.folder), metadata.version("transformers")
        assert f"transformers {theirs} on both sides" in [each["detail"] for each in doctor().findings]
        report = doctor(env=_installed(tmp_path / "site", "transformers", "4.1.0"))
        report.assert_has("version", "transformers 4.1.0 here would miss", f"transformers=={theirs}")


class TestGpu:
    def test_another_one_none_and_a_full_one(self, serve, doctor, file, stand_in_driver, tmp_path):
        serve(file, "--device=cuda", "--autotune=off", transport="vmm", env=stand_in_driver(0)).ready()
        remedy = f"{GPUS[0]} in CUDA_VISIBLE_DEVICES"
        doctor(env=stand_in_driver(1)).assert_has("gpu", f"{GPUS[0]} and this process sees {GPUS[1]}", remedy)
        doctor(env={"CUDA_VISIBLE_DEVICES": ""}).assert_has("gpu", "no GPU can be used", remedy)
        doctor(program=_without("cuda")).assert_has("gpu", "CUDA cannot be called", "install cuda-bindings")
        with (tmp_path / "site/cuda/bindings/driver.py").open("a") as driver:
            driver.write(
                "def cuDevicePrimaryCtxRetain(_): return [SimpleNamespace(name='CUDA_ERROR_OUT_OF_MEMORY')]"
            )
        doctor(env=stand_in_driver(0)).assert_has("memory", "cuDevicePrimaryCtxRetain", "free about 1GiB")

    def test_a_host_tier_component_needs_its_gpu_too(self, serve, doctor, file, stand_in_driver):
        flags = ["--device=cuda", "--autotune=off", "--tier=host"]
        serve(file, *flags, transport="vmm", env=stand_in_driver(0)).ready()
        doctor("--component=model", env=stand_in_driver(1)).assert_has("gpu", GPUS[0])
        if not torch.backends.cuda.is_built():
            doctor(env=stand_in_driver(0)).assert_has("torch", "CUDA", "build of torch")

    @pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU build of torch")
    def test_other_bytes_and_a_torch_with_no_cuda(self, serve, doctor, file, stand_in_driver):
        """The stand-in maps new memory, and not the keeper's."""
        serve(file, "--device=cuda", "--autotune=off", transport="vmm", env=stand_in_driver(0)).ready()
        report = doctor(env=stand_in_driver(0))
        assert ("gpu", "ok") in report.verdicts()
        report.assert_has("mapping", "has been written to", "weightcache verify")
        report.assert_has("torch", f"torch {torch.__version__} cannot use", "build of torch")

    @pytest.mark.gpu
    def test_a_real_one_that_is_hidden(self, serve, doctor, file):
        (gpu,) = serve(file, transport="vmm").ready().status().config.gpus
        doctor(env={"CUDA_VISIBLE_DEVICES": ""}).assert_has("gpu", gpu, f"{gpu} in CUDA_VISIBLE_DEVICES")
        assert doctor(env={"CUDA_VISIBLE_DEVICES": gpu}).healthy

    @pytest.mark.gpu
    @pytest.mark.alone
    def test_a_real_one_that_is_full(self, serve, doctor, file):
        serve(file, "--autotune=off", transport="vmm").ready()
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
        try:
            report = doctor()
        finally:
            del ballast
            torch.cuda.empty_cache()
        report.assert_has("memory", "too little to map model rank 0", "free about 1GiB")
        assert doctor().healthy

    @any_gpu
    def test_a_parked_component_stays_parked(self, gpu, doctor):
        keeper = gpu.serve({"model": 2}).ready()
        assert keeper.command("park").returncode == 0
        doctor(env=gpu.env()).assert_has("mapping", "is parked", "weightcache wake model", verdict="skipped")
        in_pod = doctor(env=gpu.env() | IN_A_POD)
        in_pod.assert_has("mapping", "is parked", "python3 -m weightcache_daemon wake", verdict="skipped")
        assert keeper.status().shards[0].parked


@pytest.mark.usefixtures("as_root")
@pytest.mark.parametrize("driver", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def test_namespaces_that_ipc_needs(serve, doctor, file, stand_in_driver, driver):
    env = stand_in_driver(0) if driver == "stand-in" else {}
    serve(file, "--device=cuda", "--autotune=off", transport="ipc", env=env).ready()
    assert ("namespaces", "ok") in doctor(env=env).verdicts()
    for flags, names in [(["--ipc"], "IPC"), (["--pid"], "PID"), (["--ipc", "--pid"], "IPC and PID")]:
        report = doctor(env=env, prefix=["unshare", *flags, "--fork", "--kill-child", "--mount-proc"])
        assert report.verdicts()[-1] == ("namespaces", "failed")
        report.assert_has("namespaces", f"keeper's {names} namespace", "--transport vmm")


class TestMemory:
    def test_a_model_that_does_not_fit_its_keeper(self, serve, doctor, tmp_path):
        save_sparse(tmp_path / "huge.safetensors", {"weight": [1 << 40]})
        keeper = serve(tmp_path / "huge.safetensors", "--linger=600")
        eventually(lambda: keeper.status().stage == "Failed")
        doctor().assert_has("memory", "needs 2.0TiB", "`weightcache plan`")

    def test_a_process_with_no_room_to_map_it(self, serve, doctor, tmp_path):
        save_sparse(tmp_path / "model.safetensors", {"weight": [1 << 30]})
        serve(tmp_path).ready()
        report = doctor(prefix=["prlimit", f"--as={2 << 30}"], env={"MALLOC_ARENA_MAX": "1"})
        report.assert_has("memory", "too little to map model rank 0", "(ulimit -v) by 2.0GiB")


def test_a_torch_that_is_missing_or_broken(serve, doctor, file, tmp_path):
    serve(file).ready()
    doctor(program=_without("torch")).assert_has("torch", "not installed", "install torch", verdict="warning")
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so: cannot open')")
    doctor(env={"PYTHONPATH": python_path(tmp_path)}).assert_has("torch", "libcudart.so", "build of torch")
