"""Gives SGLang `--load-format weightcache`.

SGLang only logs a plugin that fails. It then knows no such format, and so stops where it would read the disk.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from weightcache.checkpoint import hub
from weightcache.engines import hub_copy
from weightcache.engines.arguments import FORMAT
from weightcache.engines.dialect import TRIPPED
from weightcache.engines.sglang import hooks, stores
from weightcache.engines.sglang.flags import SGLANG
from weightcache.engines.sglang.hooks import hook
from weightcache.engines.sglang.server import TOKENIZER_VARIABLE
from weightcache.protocol.sockets import BUILDER_SOCKET_VARIABLE, FALLBACK_VARIABLE

_NOT_LAUNCHED = "WeightCache cannot attach an embedded SGLang: run `sglang serve`, and keep our PYTHONPATH"


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    if os.environ.get(SGLANG.tripwire) == TRIPPED:  # we have loaded, but no launcher has run
        os.environ[SGLANG.tripwire] = _NOT_LAUNCHED
    verify = hook("verify_load_format")

    def verify_with_ours(config: Any) -> None:
        if config.load_format == FORMAT:
            _install_loader()
            config.load_format = "auto"  # for all else that reads the disk with it, such as LoRA
        verify(config)

    hook("LoadConfig")._verify_load_format = verify_with_ours
    hook("add_load_format_choices")([FORMAT])
    if folder := os.environ.get(stores.FOLDER_VARIABLE):
        stores.keep_in(folder)
    if tokenizer := os.environ.get(TOKENIZER_VARIABLE):
        _keep_on_branch(*json.loads(tokenizer))


def _keep_on_branch(tokenizer: str, branch: str) -> None:
    """SGLang would look for the model's commit in the tokenizer's repository."""

    def read_at_branch(read: Callable[..., Any], name: str, *arguments: Any, **options: Any) -> Any:
        if name == tokenizer:
            if model := options.get("model_name"):  # a processor reads both at one revision
                options["model_name"] = _settings_folder(model, options["revision"])
            options["revision"] = branch
        return read(name, *arguments, **options)

    for read in map(hook, ("get_tokenizer", "get_processor")):
        hook("plugin_hook")(f"{read.__module__}.{read.__name__}", hook("AROUND"))(read_at_branch)


def _settings_folder(model: str, commit: str) -> str:
    from huggingface_hub import snapshot_download

    with suppress(Exception):  # with no hub, those that are here must do
        snapshot_download(model, revision=commit, allow_patterns=["*config.json", "chat_template.*"])
    return str(hub.cached_folder(model, commit, hub.Lookup()) or model)


@functools.cache
def _install_loader() -> None:
    from weightcache.engines.ranks.source import source_for
    from weightcache.engines.sglang.load import SglangLoad

    hooks.check_for_ranks()
    usual = hook("runner_get_model_loader")

    class WeightCacheLoader(hook("BaseModelLoader")):  # type: ignore[misc]
        def load_model(self, *, model_config: Any, device_config: Any) -> Any:
            load = SglangLoad(self.load_config, model_config, device_config)
            if BUILDER_SOCKET_VARIABLE in os.environ and (target := hook("get_model")()).revision:
                # By a builder's second start, SGLang has fetched all that it will ever ask for.
                read = [(target.model_path, target.revision), (load.name, load.revision)]
                other = os.environ.get(TOKENIZER_VARIABLE)
                hub_copy.save(target.revision, [*read, json.loads(other)] if other else read)
            source = source_for(load.rank, os.environ.get(FALLBACK_VARIABLE) == "1")
            if not model_config.is_draft_model:  # the target's bytes include its drafts'
                self.preloaded_weights_bytes = source.external_bytes(load)
            return source.model(load, model_config.is_draft_model)

        def download_model(self, model_config: Any) -> None:
            """The keeper has the weights, and a fallback fetches its own."""

    def get_model_loader(load_config: Any, model_config: Any) -> Any:
        """A draft can have a format of its own."""
        is_ours = hook("get_model")().load_format == FORMAT
        return WeightCacheLoader(load_config) if is_ours else usual(load_config, model_config)

    hook("runner_loading").get_model_loader = get_model_loader
    for name in ("runner_updates", "scheduler_updates", "checker"):
        hook(name).assert_weight_cache_inactive = _refuse


def _refuse(operation: str) -> NoReturn:
    # SGLang answers a request with an error of this class, and would end on any other.
    raise RuntimeError(f"cached weights are read-only, so there is no {operation}; use `weightcache reload`")
