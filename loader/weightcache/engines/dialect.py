"""What a server's command line calls things, which admission, the keeper and the launcher must read alike."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

TENSOR = "--tensor-parallel-size"
PIPELINE = "--pipeline-parallel-size"
DATA = "--data-parallel-size"
MODEL = "--model"
REVISION = "--revision"
DTYPE = "--dtype"
TRUST = "--trust-remote-code"
LOAD_FORMAT = "--load-format"
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
OFF = "false"
# In a container whose command hides the engine: which commands to hand to the launcher, and its words.
INTERCEPT_VARIABLE = "WEIGHTCACHE_INTERCEPT"
TRIPPED = (
    "WeightCache did not load: add to PYTHONPATH, never replace it, and list weightcache among any plugins"
)

_PYTHON = re.compile(r"python[\d.]*")
MOVES_WEIGHTS = "it moves weights that the cache owns"
SIZES = (TENSOR, PIPELINE, DATA)


@dataclass(frozen=True)
class Dialect:
    name: str
    title: str
    # Those that serve, run with `python -m`. Both engines also have `NAME serve`.
    modules: tuple[str, ...]
    port: int
    # The flag for the part of a GPU that it fills.
    gpu_share: str
    # The variable that names its folder of compiled code.
    cache_variable: str
    # A variable that stops the engine's start while it holds TRIPPED, which only our own code removes.
    # Without one, an engine that is out of admission's sight could load from disk unnoticed.
    tripwire: str
    aliases: Mapping[str, str]
    # The flags that decide the weights. An engine that leaves one out takes the cache's.
    shaping: tuple[str, ...]
    # Why the cache cannot serve an engine that has the flag, and the values that are harmless all the same.
    unsupported: Mapping[str, tuple[str, tuple[str, ...]]]
    # The flags that name a port where ranks meet, with their defaults.
    rank_ports: Mapping[str, int | None]
    # Parts of the flags with which other workloads connect to it, on ports that it chooses as it runs.
    peer_flags: tuple[str, ...]
    # How many ports in a row the ranks take, from each of `rank_ports`.
    rank_port_count: int = 1
    # Whether each of its releases gets other compile caches. A change would leave stored ones unused.
    keys_compile_caches: bool = True
    # The flag for a tokenizer other than the model's own.
    tokenizer: str = "--tokenizer"
    # Files that it takes for another format of model, if a folder has no other weights.
    misleading_weights: tuple[str, ...] = ()
    # Whether `--disable-NAME` turns `--enable-NAME` off.
    has_disable_flags: bool = False
    # Part of the name of an image whose entrypoint is `NAME serve`.
    stock_image: str | None = None
    # Whether one release can load beside another's cache, and share its tensors. It must load in one thread.
    shares_across_releases: bool = False

    @property
    def starts(self) -> list[list[str]]:
        """The two words of each command that serves. Python's own come before any `-m`."""
        return [[self.name, "serve"], *(["-m", module] for module in self.modules)]

    def owns_variable(self, name: str) -> bool:
        return name.startswith(self.name.upper())

    def find(self, words: Sequence[str]) -> tuple[int, int] | None:
        """Where the server's program starts among these words, and where its arguments do."""
        for start, word in enumerate(words):
            program, end = os.path.basename(word), start + 1
            if program == self.name and list(words[end : end + 1]) == ["serve"]:
                return start, end + 1
            if _PYTHON.fullmatch(program):
                while end < len(words) and words[end].startswith("-") and words[end] != "-m":
                    end += 1
                if list(words[end : end + 2]) in (["-m", module] for module in self.modules):
                    return start, end + 2
        return None
