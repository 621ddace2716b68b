"""How `vllm serve` is started, for a builder and for a user."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightcache.engines import arguments
from weightcache.engines.arguments import FORMAT, PROMPTS, RENDEZVOUS_PORT
from weightcache.engines.base import BuilderStart, Launch, Post, Recipe, Supervision
from weightcache.engines.dialect import DATA, LOAD_FORMAT, MODEL, OFF
from weightcache.engines.options import Options, is_known
from weightcache.engines.vllm import imports
from weightcache.engines.vllm.flags import LOADER_CONFIG, VLLM
from weightcache.protocol import messages as pb

TUNING_VARIABLE = "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"
RESUMING_VARIABLE = "WEIGHTCACHE_VLLM_RESUMES"
LENDING_VARIABLE = "WEIGHTCACHE_VLLM_LENDS"
FELL_BACK_VARIABLE = "WEIGHTCACHE_VLLM_FELL_BACK"
_DATA_PORT = 7484
_SHARE, MAX_SHARE = VLLM.gpu_share, 0.5
NO_ROOM = f"beside a KV cache of fixed size, a standby needs {_SHARE} {MAX_SHARE} or less"
_FIXED_KV = ("--kv-cache-memory-bytes", "--kv-cache-memory", "--num-gpu-blocks-override")
_EXTENSIBLE = "--enable-extensible-kv-cache"
_TUNE = "--enable-flashinfer-autotune"
_CHOSEN_BY_KEEPER = (
    *("--master-addr", "--master-port", "--headless", "--data-parallel-address", "--data-parallel-rank"),
    *("--data-parallel-size-local", "--data-parallel-start-rank", "--hf-config-path"),
)
_FOR_CLIENTS = (
    *("--host", "--port", "--uds", "--api-", "--ssl-", "--grpc", "--root-path", "--middleware"),
    *("--kv-transfer-", "--kv-events-"),  # a builder must not join the engines' peers
)
_DISK_FORMATS = ("auto", "hf", "safetensors", "mistral", "fastsafetensors", "instanttensor", "runai_streamer")


class Vllm:
    dialect = VLLM
    preloads = staticmethod(imports.ahead)

    def settle(self, given: Options) -> Options:
        arguments.check_for_builder(given, _CHOSEN_BY_KEEPER, _DISK_FORMATS)
        return given.only(lambda flag: not flag.startswith(_FOR_CLIENTS))

    def building(self, start: BuilderStart) -> Launch:
        recipe, options = start.recipe, Options.parse(VLLM, start.recipe.arguments)
        has_tokenizer = options.get("--tokenizer") or arguments.has_tokenizer(start)
        decides_tuning = options.get(_TUNE) or "enable_flashinfer_autotune" in options.mapping(
            "--kernel-config"
        )
        words = [
            *("serve", recipe.model, *_with_our_format(options), "--uvicorn-log-level=warning"),
            *([f"--revision={recipe.revision}"] if recipe.revision else []),
            *_tokenizer_revision(options, recipe.model, start.written_revision),
            *([] if has_tokenizer else ["--skip-tokenizer-init"]),
            *([] if start.autotune or decides_tuning else [_TUNE.replace("--", "--no-", 1)]),
            *(["--headless"] if start.node_rank else [f"--uds={start.socket}", "--api-server-count=1"]),
            *_rendezvous(start, options),
        ]
        local = {"VLLM_HOST_IP": "127.0.0.1", **arguments.ON_LOOPBACK}
        own = {"VLLM_API_KEY": "", "VLLM_NO_USAGE_STATS": "1", **(local if start.nodes == 1 else {})}
        own["VLLM_RPC_BASE_PATH"] = str(start.socket.parent)  # a killed server leaves its sockets
        own["VLLM_LOGGING_LEVEL"] = os.environ.get("VLLM_LOGGING_LEVEL") or "WARNING"
        _adopt_earlier_tables()
        return Launch([self.forked_module(["vllm", "serve"]), *words], _environment() | own)

    def disk_options(self, recipe: Recipe) -> Mapping[str, Any]:
        options = Options.parse(VLLM, recipe.arguments)
        return {
            "load_format": options.get(LOAD_FORMAT) or "auto",
            "model_loader_extra_config": options.mapping(LOADER_CONFIG),
        }

    def answers(self, recipe: Recipe, post: Post) -> list[list[float]]:
        copies = Options.parse(VLLM, recipe.arguments).size(DATA)
        headers = [{"X-data-parallel-rank": str(copy)} for copy in range(copies)] if copies > 1 else [{}]
        return [answer for each in headers for prompt in PROMPTS if (answer := _answer(post, prompt, each))]

    def attaching(self, written: Options, resolved: Options, manifest: pb.Manifest, fallback: bool) -> Launch:
        words = [*_with_our_format(written), *[f"{LOADER_CONFIG}.fallback=true"] * fallback]
        if arguments.pins(resolved, manifest.fingerprint.source):
            words += _tokenizer_revision(resolved, resolved.get(MODEL), resolved.get("--revision"))
        return Launch([*words, *arguments.from_cache(resolved, manifest, fallback)], _environment())

    def loading(self, written: Options) -> Launch:
        is_ours = written.get(LOAD_FORMAT) == FORMAT
        words = _without_loader(written) if is_ours else written.words
        return Launch(words, _environment() | {FELL_BACK_VARIABLE: "1"})

    def asks_for_fallback(self, options: Options) -> bool:
        return options.mapping(LOADER_CONFIG).get("fallback") is True

    def why_no_standby(self, options: Options) -> str | None:
        for flag in (DATA, "--api-server-count", "--nnodes", "--headless", "--grpc-port"):
            if (value := options.get(flag)) not in (None, "1", OFF) and is_known(value or ""):
                return f"vLLM has no standby with {flag}"
        has_fixed_size = any(map(options.get, _FIXED_KV)) or options.get(_EXTENSIBLE) == OFF
        return NO_ROOM if has_fixed_size and _fills_gpu(options) else None

    def can_borrow(self, options: Options) -> bool:
        return _fills_gpu(options) and not self.why_no_standby(options)

    def forked_module(self, program: Sequence[str]) -> str:
        arguments.check_unwrapped(program, VLLM)
        return "vllm.entrypoints.cli.main" if program[-1] == "serve" else program[-1]

    def ready_to_fork(self, supervision: Supervision | None) -> None:
        from weightcache.engines.vllm.takeover import patches

        patches.install(supervision)


def tuning_folder() -> Path | None:
    """Beside vLLM's compile cache, which builders and engines share."""
    if given := os.environ.get(TUNING_VARIABLE):
        return Path(given)
    return Path(root, "autotune") if (root := os.environ.get("VLLM_CACHE_ROOT")) else None


def _fills_gpu(options: Options) -> bool:
    with suppress(ValueError):  # it is not known yet, or vLLM will refuse it
        return float(options.get(_SHARE) or ("$" if options.get("--config") else "1")) > MAX_SHARE
    return False


def _environment() -> dict[str, str]:
    """vLLM's command would spawn its core, which then imports everything again."""
    chosen = {"VLLM_WORKER_MULTIPROC_METHOD": os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") or "fork"}
    chosen["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # as vLLM has it, or asking for a GPU would bar a fork
    if (plugins := os.environ.get("VLLM_PLUGINS")) is not None:
        chosen["VLLM_PLUGINS"] = f"{plugins},{FORMAT}"
    return chosen | ({TUNING_VARIABLE: str(folder)} if (folder := tuning_folder()) else {})


def _tokenizer_revision(options: Options, model: str | None, written: str | None) -> list[str]:
    """The model's commit takes the place of the branch or tag that another repository would follow."""
    from weightcache.engines import hub_copy  # which imports the registry, and so this module

    tokenizer, branch = options.get("--tokenizer"), arguments.branch_of(written)
    if not tokenizer or tokenizer == model or branch != written or options.get("--tokenizer-revision"):
        return []
    return [f"--tokenizer-revision={hub_copy.tokenizer_revision(tokenizer, branch)}"]


def _with_our_format(options: Options) -> list[str]:
    return [*_without_loader(options), f"{LOAD_FORMAT}={FORMAT}"]


def _without_loader(options: Options) -> Sequence[str]:
    return options.only(lambda flag: flag not in (LOAD_FORMAT, LOADER_CONFIG)).words


def _rendezvous(start: BuilderStart, options: Options) -> list[str]:
    if start.nodes == 1:
        return []
    across_copies = [f"--data-parallel-address={start.leader_host}", f"--data-parallel-rpc-port={_DATA_PORT}"]
    return [
        *(f"--nnodes={start.nodes}", f"--node-rank={start.node_rank}"),
        *(f"--master-addr={start.leader_host}", f"--master-port={RENDEZVOUS_PORT}"),
        *(across_copies if options.size(DATA) > 1 else []),
    ]


def _adopt_earlier_tables() -> None:
    """Release 0.1.0 kept a folder of them for each command line."""
    if folder := tuning_folder():
        for earlier in folder.parent.parent.glob("vllm-tables/*"):
            for path in (each for each in earlier.rglob("*") if each.is_file()):
                if not (target := folder / path.relative_to(earlier)).exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, target)


def _answer(post: Post, prompt: list[int], headers: Mapping[str, str]) -> list[float]:
    """The salt keeps a repeated prompt out of the prefix cache, whose sums are taken in another order."""
    salt = {"cache_salt": secrets.token_hex(8)}
    greedy = dict(prompt=prompt, max_tokens=4, temperature=0, ignore_eos=True, **salt)
    if reply := post("/v1/completions", dict(greedy, logprobs=0, return_tokens_as_token_ids=True), headers):
        return list(reply["choices"][0]["logprobs"]["token_logprobs"])
    reply = post("/pooling", dict(input=prompt, **salt), headers)
    return _flat(reply["data"][0]["data"]) if reply else []


def _flat(value: Any) -> list[float]:
    return [number for each in value for number in _flat(each)] if isinstance(value, list) else [value]
