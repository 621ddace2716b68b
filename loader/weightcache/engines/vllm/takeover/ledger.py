"""The open requests with what each has generated, and which of them a core is to get next.

A request that is in two crashes with hardly a step between them is a suspect. Suspects go to the next core
one at a time, each until it has shown that it can go on. One that is alone in a third crash is the cause.
Its like fail with it, and for a while after it, as clients try again.
"""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

_SUSPECT, _GUILTY = 2, 3
# One step shows nothing, as a resumed request's first token comes from a prefill, with other kernels.
_STEPS_THAT_ACQUIT = 4
BAN_SECONDS = 600.0


@dataclass
class Entry:
    request: Any
    tokens: list[int] = field(default_factory=list)
    # The crashes that it has been in since it was last acquitted, and its steps since the last of them.
    strikes: int = 0
    steps: int = 0
    is_in_core: bool = False
    is_resumed: bool = False
    # Each piece of a streamed input has an end of its own, and a last piece says that no more will come.
    ends_to_come: int = 0
    has_more_input: bool = False
    adapter_version: str = ""


class Crash(NamedTuple):
    """The ids of the requests that it has ended, and what the core had done."""

    guilty: list[str]
    unresumable: list[str]
    had_requests: bool
    has_served: bool


class Ledger:
    def __init__(self, can_resume_output: bool) -> None:
        self._can_resume_output = can_resume_output
        self.entries: dict[str, Entry] = {}
        # A request whose input is streamed has one of these for each piece.
        self._waiting: deque[Any] = deque()
        self._on_trial: Entry | None = None
        self._has_served = False
        self._banned_until: dict[int, float] = {}

    def is_banned(self, request: Any) -> bool:
        self._banned_until = {key: end for key, end in self._banned_until.items() if end > time.monotonic()}
        return bool(self._banned_until) and _likeness(request) in self._banned_until

    def add(self, request: Any) -> None:
        self.entries.setdefault(request.request_id, Entry(request))
        self._waiting.append(request)

    def close(self, request_id: str) -> None:
        self._end_trial_of(self.entries.pop(request_id, None))

    def note_sent(self, entry: Entry, request: Any) -> None:
        entry.is_in_core, entry.has_more_input = True, request.resumable
        entry.ends_to_come += request is entry.request or request.resumable
        self._close_if_whole(entry)

    def note(self, request_id: str, tokens: list[int], is_last: bool) -> Entry | None:
        if entry := self.entries.get(request_id):
            entry.tokens += tokens
            entry.steps += 1
            entry.ends_to_come -= is_last
            if entry.steps == _STEPS_THAT_ACQUIT or is_last:
                entry.strikes, self._has_served = 0, True
                self._end_trial_of(entry)
                self._close_if_whole(entry)
        return entry

    @property
    def has_due(self) -> bool:
        return bool(self._waiting) and not self._on_trial

    def take_due(self) -> list[tuple[Entry, Any]]:
        due = []
        while self.has_due:
            request = self._waiting.popleft()
            if entry := self.entries.get(request.request_id):
                due.append((entry, request))
                self._on_trial = entry if entry.strikes >= _SUSPECT else None
        return due

    def crash(self) -> Crash:
        """Every request that goes on waits again."""
        present = {name: entry for name, entry in self.entries.items() if entry.is_in_core}
        for entry in present.values():
            entry.strikes, entry.steps, entry.ends_to_come = entry.strikes + 1, 0, 0
            entry.is_in_core, entry.is_resumed = False, bool(entry.tokens)
            if len(present) == 1 and entry.strikes >= _GUILTY:
                self._banned_until[_likeness(entry.request)] = time.monotonic() + BAN_SECONDS
        crash = Crash(
            [name for name, entry in self.entries.items() if self.is_banned(entry.request)],
            [
                name
                for name, entry in self.entries.items()
                if entry.request.resumable or (entry.tokens and not self._can_resume_output)
            ],
            bool(present),
            self._has_served,
        )
        for name in (*crash.guilty, *crash.unresumable):
            self.close(name)
        order = partial(self._precedence, bool(crash.guilty))
        self._waiting = deque(entry.request for entry in sorted(self.entries.values(), key=order))
        self._on_trial, self._has_served = None, False
        return crash

    def _close_if_whole(self, entry: Entry) -> None:
        if not (entry.ends_to_come or entry.has_more_input):
            self.close(entry.request.request_id)

    def _end_trial_of(self, entry: Entry | None) -> None:
        if entry is self._on_trial:
            self._on_trial = None

    def _precedence(self, has_verdict: bool, entry: Entry) -> tuple[bool, bool, bool]:
        """Suspects may be a mere backlog, so they come first only once one has proved guilty."""
        # A core takes no other request while it compiles a resumed one's grammar.
        is_structured = getattr(entry.request.params, "structured_outputs", None) is not None
        return entry is not self._on_trial, (entry.strikes >= _SUSPECT) != has_verdict, is_structured


def _likeness(request: Any) -> int:
    """The choices of one request differ in their seeds."""
    params, embeddings = request.params, request.prompt_embeds
    return hash(
        (
            None if request.prompt_token_ids is None else tuple(request.prompt_token_ids),
            None if embeddings is None else repr(embeddings.double().sum().item()),
            tuple(each.identifier for each in request.mm_features or ()),
            request.lora_request,
            repr([getattr(params, name) for name in params.__struct_fields__ if name != "seed"]),
        )
    )
