"""A plugin for vLLM's scheduler that holds answers half-way, and crashes on one prompt."""

import os
import time
from contextlib import suppress
from pathlib import Path

POISON = [666, 666, 666]


def register():
    from vllm.v1.core.sched.scheduler import Scheduler

    # A site has its plugins in a folder of its own.
    folder, schedule = Path(__file__).parents[1], Scheduler.schedule

    def schedule_with_faults(self, *arguments, **options):
        if any(list(each.prompt_token_ids) == POISON and each.num_output_tokens > 1 for each in self.running):
            raise RuntimeError("poisoned")
        held = []
        with suppress(FileNotFoundError):
            limit = int(os.readlink(folder / "limit"))
            held = [each for each in self.running if each.num_output_tokens >= limit]
            (folder / f"held-{limit}-{len(held)}").touch()
        self.running[:] = [each for each in self.running if each not in held]
        scheduled = schedule(self, *arguments, **options)
        self.running += held
        if held and not scheduled.total_num_scheduled_tokens:
            time.sleep(0.02)  # or the core would spin for as long as the test holds them
        return scheduled

    Scheduler.schedule = schedule_with_faults


class Brake:
    def __init__(self, site):
        self._folder = site.folder
        site.add_plugin("faults", Path(__file__).read_text())

    def hold_at(self, tokens):
        (fresh := self._folder / "fresh").symlink_to(str(tokens))
        fresh.replace(self._folder / "limit")
        self._limit = tokens

    def holds(self, count):
        return (self._folder / f"held-{self._limit}-{count}").exists()

    def release(self):
        (self._folder / "limit").unlink()
