"""What every part of `make bench` works with: the model, its keepers, an idle GPU and the samples."""

import os
import tempfile
from collections import defaultdict
from functools import cached_property

from tests.bench import fills
from tests.bench.pools import BuilderForks, in_a_fork
from tests.support import models
from tests.support.gpu import MIB, used_bytes
from tests.support.processes import Keeper, eventually
from weightcache.checkpoint.checkpoint import open_checkpoint
from weightcache.checkpoint.files import select


class Model:
    def __init__(self, path):
        self.path, checkpoint = path, open_checkpoint(select(path))
        self.size = checkpoint.stored_bytes
        self.digest = checkpoint.digest()  # on the host; also warms the page cache
        self._sums = None

    def check(self, seconds, sums):
        self._sums = self._sums or sums
        assert sums == self._sums, "two loaders disagree on the weights"
        return seconds


class Harness:
    """A subclass has a method for each part."""

    def __init__(self, scratch, runs, model_folder=None):
        self.scratch, self.runs = scratch, runs
        self._model_folder = model_folder or scratch / "8b"
        self._as_builder = BuilderForks().run
        in_a_fork(fills.pinned, MIB)  # in case a first context leaves anything behind
        self.idle_bytes = used_bytes()
        self.samples = defaultdict(list)
        self.peer_settings = {}
        self._part = None

    def run(self, part):
        self._part = part
        getattr(self, part)()
        self._settle()

    @cached_property
    def model(self):
        path = self._model_folder
        if not (path / "tokenizer.json").exists():  # which is written last
            in_a_fork(models.save_llama_8b, path)
            models.byte_tokenizer().save_pretrained(path)
        os.sync()  # or writing it back would compete with the first runs
        return Model(path)

    def _keeper(self, model, engine, *flags, transport="vmm", **options):
        # A new folder, or it would first wait for engines of the last keeper to hand their weights back.
        folder = tempfile.mkdtemp(dir=self.scratch)
        flags = "--engine", engine, "--transport", transport, *(flags or ["--autotune=off"])
        return Keeper(model.path, folder, *flags, **options)

    def _note(self, row, value):
        self.samples[f"{self._part}.{row}"].append(value)

    def _extend(self, rows):
        for row, values in rows:
            self.samples[f"{self._part}.{row}"] += values

    def _note_overhead(self, model, way, before=None):
        self._note(f"overhead_{way}_mib", (used_bytes() - (before or self.idle_bytes) - model.size) / MIB)

    def _settle(self):
        eventually(lambda: used_bytes() <= self.idle_bytes + 2 * MIB)
