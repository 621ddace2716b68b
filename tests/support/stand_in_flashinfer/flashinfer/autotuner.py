import contextlib
import functools
import json
import os
import time
from pathlib import Path


def _collect_metadata():
    return {"flashinfer_version": "stand-in", "gpu": os.environ.get("STAND_IN_GPU", "first")}


class AutoTuner:
    def __init__(self):
        self.is_tuning_mode, self.entries = False, {}

    @classmethod
    @functools.cache
    def get(cls):
        return cls()

    def choose_one(self, name, runners, config, inputs):
        a, b, bias = inputs[:3]
        key = str((*a.shape, b.shape[1], bias is not None))
        if not self.search_cache(key)[0] and self.is_tuning_mode:
            with contextlib.suppress(RuntimeError):
                self.entries[key] = self._profile_single_kernel()
        return runners[0], self.entries.get(key, -1)

    def search_cache(self, key):
        return (key in self.entries,)

    def _prepare_input_tensors_with_batches(self, inputs, config):
        return [inputs]

    def _profile_single_kernel(self):
        match os.environ.get("STAND_IN_FAULT"):
            case "silent":
                raise RuntimeError("the timing kernel does not compile")
            case "hang":
                time.sleep(600)
            case "crash":
                os._exit(9)
        return 1

    def save_configs(self, path):
        Path(path).write_text(json.dumps({"_metadata": _collect_metadata(), **self.entries}))

    def load_configs(self, path):
        table = json.loads(Path(path).read_text())
        if fits := table.pop("_metadata") == _collect_metadata():
            self.entries |= table
        return fits

    def clear_cache(self):
        self.entries.clear()


@contextlib.contextmanager
def autotune(tune_mode, tuning_buckets=None):
    AutoTuner.get().is_tuning_mode = tune_mode
    try:
        yield
    finally:
        AutoTuner.get().is_tuning_mode = False
