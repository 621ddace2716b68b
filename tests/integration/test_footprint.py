"""What each process leaves alone."""

import os
from pathlib import Path

from image import packages
from tests.support.pauses import python_path
from tests.support.processes import run_engine

# Runs in every Python process, and records each way of reaching a GPU's driver.
TRIPWIRE = """
import os, re, sys

def record(what):
    with open(os.environ["TRIPPED"], "a") as log:
        print(what, file=log)

def audit(event, arguments):
    if event in ("open", "ctypes.dlopen"):
        if re.search(r"^/dev/nvidia|libcuda\\.so|libnvidia-ml", str(arguments[0])):
            record(arguments[0])

CALLS = {"_lazy_init", "synchronize", "empty_cache", "nvmlInit", "visible_gpus"}

def trace(frame, *_):
    code = frame.f_code
    if code.co_name in CALLS and re.search("cuda|nvml|accelerator|gpu", code.co_filename):
        record(code.co_name)

sys.addaudithook(audit)
sys.settrace(trace)  # unlike a profiler, it hears of no return and of no call to C
"""
WITHOUT_MEMFD = """
import fcntl, os
for module in (fcntl, os):
    for name in [name for name in vars(module) if "SEAL" in name or name.startswith(("MFD_", "memfd_"))]:
        delattr(module, name)
"""


def test_with_no_gpu_a_build_calls_no_accelerator_and_imports_nothing_from_the_working_folder(
    serve, small_llama, tmp_path
):
    (working := tmp_path / "working").mkdir()
    (working / "transformers.py").write_text("raise SystemExit('imported')")  # only a builder imports this
    (tmp_path / "sitecustomize.py").write_text(TRIPWIRE)
    tripped = tmp_path / "tripped"
    env = {"PYTHONPATH": python_path(tmp_path), "TRIPPED": str(tripped), "CUDA_VISIBLE_DEVICES": ""}
    keeper = serve(small_llama, transport="auto", env=env, cwd=working).ready()
    assert keeper.status().config.engine == "transformers"
    done = keeper.stop()
    assert (done.returncode, done.stderr) == (0, "")
    assert not tripped.exists(), tripped.read_text()

    serve(small_llama, transport="vmm", env=env).finished()
    assert "visible_gpus" in tripped.read_text()  # the tripwire works


def test_the_keeper_loads_neither_torch_nor_cuda(llama_keeper):
    maps = Path(f"/proc/{llama_keeper.process.pid}/maps").read_text()
    assert "cygrpc" in maps
    assert not any(library in maps for library in ("libtorch", "libcuda", "cuda/bindings"))


def test_injected_packages_shadow_nothing_of_an_images(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    packages.add_own_code(ours)
    theirs.mkdir()
    (theirs / "sitecustomize.py").write_text("MARK = 'theirs'")
    (ours / "common/only_ours.py").touch()
    (ours / "common/pytest.py").touch()
    probe = """
        import json, sitecustomize, only_ours, pytest
        print(json.dumps([sitecustomize.MARK, hasattr(pytest, "fixture")]))
    """
    assert run_engine(probe, env={**os.environ, "PYTHONPATH": f"{ours}/hook:{theirs}"}) == ["theirs", True]


def test_a_python_without_the_memfd_names_works_as_condas_must(serve, engine, assorted_file, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_MEMFD)
    env = {"PYTHONPATH": python_path(tmp_path)}
    serve(assorted_file, env=env)
    code = "hasattr(os, 'memfd_create'), weightcache.attach(timeout=120).tensors['scalar'].item()"
    assert engine(env=env).run(code) == [False, 2.5]
