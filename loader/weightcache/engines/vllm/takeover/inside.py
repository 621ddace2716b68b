"""What a core needs in order to go on from another's tokens. The server calls these methods by name."""

from __future__ import annotations

import functools
import os
import time
from typing import Any

from weightcache.engines.vllm.hooks import hook

EXPECT, WEIGHTS, IS_HEIR = "weightcache_expect", "weightcache_weights", "weightcache_is_heir"
BEGIN = "weightcache_begin"


@functools.cache
def install() -> None:
    from weightcache.engines.vllm.takeover.kv import estate, room

    core_class, preprocess = hook("EngineCore"), hook("preprocess_add_request")
    expected: dict[str, list[int]] = {}

    def expect(_: Any, tokens: dict[str, list[int]]) -> None:
        expected.clear()  # those that are left were aborted
        expected.update(tokens)

    def preprocess_and_resume(core: Any, given: Any) -> tuple[Any, int]:
        request, wave = preprocess(core, given)
        if tokens := expected.pop(request.request_id, None):
            _resume(request, tokens, core.structured_output_manager)
        return request, wave

    setattr(core_class, EXPECT, expect)
    setattr(core_class, WEIGHTS, lambda core: core.collective_rpc(_weights_of))
    setattr(core_class, IS_HEIR, estate.is_heir)
    setattr(core_class, BEGIN, estate.begin)
    estate.install()
    room.note_use_before_start()
    core_class.preprocess_add_request = preprocess_and_resume
    _leave_when_a_rank_dies()


def _leave_when_a_rank_dies() -> None:
    """vLLM would give the other ranks seconds to stop, and the core may wait on for the dead one's answer."""
    shut_down = hook("shut_down_ranks")

    def leave_or_shut_down(executor: Any) -> None:
        if executor.is_failed:
            os._exit(1)
        shut_down(executor)

    hook("MultiprocExecutor").shutdown = leave_or_shut_down


def _resume(request: Any, tokens: list[int], grammars: Any) -> None:
    """As after a preemption. The tokens stay output, for penalties, limits and seeds to treat as such."""
    request.num_preemptions, request.prefill_stats = 1, None
    if not (structure := request.structured_output_request):
        request.append_output_token_ids(tokens)
        return
    while not structure.is_grammar_ready:
        time.sleep(0.001)
    # One by one, as the end of a model's reasoning is found from the tokens so far.
    for token in tokens:
        request.append_output_token_ids(token)
        # vLLM fails a request whose grammar is an exception.
        if not (isinstance(structure.grammar, Exception) or grammars.accept_tokens(request, [token])):
            structure.grammar = ValueError("the grammar rejects what was generated before a crash")


def _weights_of(_worker: Any) -> tuple[str, bytes] | None:
    from weightcache.engines.ranks.attaching import attached_to

    return attached_to()
