"""The imports that all engines share, and what makes them safe to fork."""

import ctypes
import gc
import logging
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from weightcache.engines.registry import SCRIPT_PRELOADS
from weightcache.errors import SettingsError

log = logging.getLogger(__name__)

# Each group is used where its package is installed.
_DEFAULTS = {
    "torch": ("torch", "weightcache.client.frozen"),
    "cuda.bindings": ("weightcache.memory.transports.ipc", "weightcache.memory.transports.vmm"),
    **SCRIPT_PRELOADS,
}
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # or torch.cuda.is_available() initialises CUDA


def defaults() -> list[str]:
    return [name for package, names in _DEFAULTS.items() if _is_installed(package) for name in names]


def import_all(names: Sequence[str], optional: bool) -> None:
    given = _NVML_CHECK in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    gc.disable()  # imports make many objects and little garbage
    for name in names:
        _import(name, optional)
    gc.enable()
    if not given:
        os.environ.pop(_NVML_CHECK, None)
    gc.freeze()  # or each engine's first collection would copy every page of these objects


def after_fork() -> None:
    # Such as a temporary folder's removal: the runner does that, as the next engine needs it too.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # Or every engine would draw the same numbers. `random` sees to itself.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def check_forkable(imported: str) -> None:
    if _cuda_is_initialised():
        raise SettingsError(
            f"importing {imported!r} initialised CUDA, which a forked engine then cannot use; "
            "name other modules with --preload",
            reason="CudaInitialised",
        )


def _is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except ImportError:  # its parent is not
        return False


def _import(name: str, optional: bool) -> None:
    threads = set(threading.enumerate())
    try:
        import_module(name)
    except (Exception, SystemExit) as error:
        problem = f"cannot preload {name!r} ({type(error).__name__}: {error})"
        if not optional:
            raise SettingsError(f"{problem}; name other modules with --preload") from None
        log.warning("Going on, though it %s", problem)  # the engine may not use that package
    check_forkable(name)
    for thread in set(threading.enumerate()) - threads:
        log.warning("Importing %r started the thread %r, which engines will not have", name, thread.name)


def _cuda_is_initialised() -> bool:
    """Asks the driver, as any library may have done it. Before `cuInit` this call only fails."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
