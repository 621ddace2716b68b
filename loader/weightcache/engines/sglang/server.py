"""How `sglang serve` is started, for a builder and for a user."""

from __future__ import annotations

import json
import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from weightcache.engines import arguments
from weightcache.engines.arguments import FORMAT, PROMPTS, RENDEZVOUS_PORT
from weightcache.engines.base import BuilderStart, Launch, Post, Recipe, Supervision
from weightcache.engines.dialect import DATA, LOAD_FORMAT, MODEL, OFF
from weightcache.engines.options import Options, is_known
from weightcache.engines.sglang.flags import SGLANG
from weightcache.engines.sglang.takeover import lineage
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import FALLBACK_VARIABLE

SOCKET_VARIABLE = "WEIGHTCACHE_SGLANG_SOCKET"
TOKENIZER_VARIABLE = "WEIGHTCACHE_SGLANG_TOKENIZER"
_MAIN = "weightcache.engines.sglang.main"
_CHOSEN_BY_KEEPER = ("--dist-init-addr", "--base-gpu-id", "--gpu-id-step", "--use-ray")
_FOR_CLIENTS = (
    *("--host", "--port", "--api-key", "--admin-api-key", "--ssl-", "--enable-ssl-", "--grpc", "--sidecar"),
    *("--enable-http", "--fastapi-root-path", "--tokenizer-worker-num", "--delete-ckpt-after-loading"),
)
# A second server would want the same ports, would register its KV memory, or would not run in uvicorn.
_NO_STANDBY = (
    *(DATA, "--attn-dp-size", "--nnodes", "--nccl-port", "--dist-init-addr", "--use-ray"),
    *("--tokenizer-worker-num", "--enable-http2", "--grpc-port", "--encoder-only", "--disaggregation-mode"),
    *("--kv-events-config", "--enable-hierarchical-cache", "--enable-lmcache", "--enable-flexkv"),
)
_DISK_FORMATS = ("auto", "safetensors", "mistral", "fastsafetensors", "instanttensor")


class Sglang:
    dialect = SGLANG

    def preloads(self) -> list[str]:
        """SGLang's own modules ask for the GPU as they are imported, after which no fork could use it.

        So the next server is forked ahead, and imports them while this one serves.
        """
        return ["torch"]

    def settle(self, given: Options) -> Options:
        arguments.check_for_builder(given, _CHOSEN_BY_KEEPER, _DISK_FORMATS)
        return given.only(lambda flag: not flag.startswith(_FOR_CLIENTS))

    def building(self, start: BuilderStart) -> Launch:
        recipe, options = start.recipe, Options.parse(SGLANG, start.recipe.arguments)
        has_tokenizer = options.get(SGLANG.tokenizer) or arguments.has_tokenizer(start)
        words = [
            *(_MAIN, "serve", f"--model-path={recipe.model}", "--model-type=llm", "--log-level=warning"),
            *_with_our_format(options),
            *([f"--revision={recipe.revision}"] if recipe.revision else []),
            *([] if has_tokenizer else ["--skip-tokenizer-init"]),
            *([] if start.autotune else ["--disable-flashinfer-autotune"]),
            # Its warm-up would call the port, from which it also derives others. Our prompts do instead.
            *("--skip-server-warmup", f"--port={_free_port()}"),
            *_rendezvous(start),
        ]
        local = {"SGLANG_HOST_IP": "127.0.0.1", **arguments.ON_LOOPBACK} if start.nodes == 1 else {}
        own = {SOCKET_VARIABLE: str(start.socket), "SGLANG_RUST_SERVER": "0", **local}
        if recipe.revision:
            own |= _other_tokenizer(options, recipe.model, start.written_revision)
        return Launch(words, _environment() | own)

    def disk_options(self, recipe: Recipe) -> Mapping[str, Any]:
        return {"load_format": Options.parse(SGLANG, recipe.arguments).get(LOAD_FORMAT) or "auto"}

    def answers(self, recipe: Recipe, post: Post) -> list[list[float]]:
        options = Options.parse(SGLANG, recipe.arguments)
        copies = options.size(DATA) * options.size("--attn-dp-size")
        routes = [{"routed_dp_rank": copy} for copy in range(copies)] if copies > 1 else [{}]
        answer = _generated if post("/model_info", None, {})["is_generation"] else _embedded
        return [answer(post, dict(route, input_ids=prompt)) for route in routes for prompt in PROMPTS]

    def attaching(self, written: Options, resolved: Options, manifest: pb.Manifest, fallback: bool) -> Launch:
        words = [*_with_our_format(written), *arguments.from_cache(resolved, manifest, fallback)]
        own = {FALLBACK_VARIABLE: "1"} if fallback else {}
        if arguments.pins(resolved, manifest.fingerprint.source):
            own |= _other_tokenizer(resolved, resolved.get(MODEL), resolved.get("--revision"))
        return Launch(words, _environment() | own)

    def loading(self, written: Options) -> Launch:
        is_ours = written.get(LOAD_FORMAT) == FORMAT
        return Launch(_without_loader(written) if is_ours else written.words, {})

    def asks_for_fallback(self, options: Options) -> bool:
        return False

    def why_no_standby(self, options: Options) -> str | None:
        for flag in _NO_STANDBY:
            if (value := options.get(flag)) not in (None, "1", "null", OFF) and is_known(value or ""):
                return f"SGLang has no standby with {flag}"
        return None

    def can_borrow(self, options: Options) -> bool:
        return False

    def forked_module(self, program: Sequence[str]) -> str:
        arguments.check_unwrapped(program, SGLANG)
        return _MAIN

    def ready_to_fork(self, supervision: Supervision | None) -> None:
        if supervision:
            lineage.begin(supervision.wants_standby)


def kernel_folder() -> dict[str, str]:
    """The kernels that SGLang compiles with nvcc do not follow its other caches by themselves."""
    name, caches = "SGLANG_JIT_CACHE_DIR", os.environ.get("SGLANG_CACHE_DIR")
    return {name: os.environ.get(name) or os.path.join(caches, "jit")} if caches else {}


def _environment() -> dict[str, str]:
    """Uneven pipeline stages in the cache would look like other programs on some of the GPUs."""
    balance, plugins = "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", os.environ.get("SGLANG_PLUGINS")
    return {balance: os.environ.get(balance, "0"), **kernel_folder()} | (
        {"SGLANG_PLUGINS": f"{plugins},{FORMAT}"} if plugins else {}
    )


def _other_tokenizer(options: Options, model: str | None, written: str | None) -> dict[str, str]:
    """SGLang has no flag for its revision, so our plugin is told."""
    if not (name := options.get(SGLANG.tokenizer)) or name == model or os.path.exists(name):
        return {}
    return {TOKENIZER_VARIABLE: json.dumps([name, arguments.branch_of(written)])}


def _with_our_format(options: Options) -> list[str]:
    return [*_without_loader(options), f"{LOAD_FORMAT}={FORMAT}"]


def _without_loader(options: Options) -> Sequence[str]:
    return options.only(lambda flag: flag != LOAD_FORMAT and not flag.startswith("--weight-cache-")).words


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return int(trial.getsockname()[1])


def _rendezvous(start: BuilderStart) -> list[str]:
    host = f"[{start.leader_host}]" if ":" in start.leader_host else start.leader_host
    words = [f"--nnodes={start.nodes}", f"--node-rank={start.node_rank}"]
    return [*words, f"--dist-init-addr={host}:{RENDEZVOUS_PORT}"] if start.nodes > 1 else []


def _generated(post: Post, request: Mapping[str, Any]) -> list[float]:
    """The salt keeps a repeated prompt out of the prefix cache, whose sums are taken in another order."""
    greedy = dict(max_new_tokens=4, temperature=0, ignore_eos=True)
    body = dict(request, sampling_params=greedy, return_logprob=True, cache_salt=secrets.token_hex(8))
    return [each[0] for each in post("/generate", body, {})["meta_info"]["output_token_logprobs"]]


def _embedded(post: Post, request: Mapping[str, Any]) -> list[float]:
    return list(post("/encode", request, {})["embedding"])
