"""Changes vLLM's settings from inside, which reaches programs that embed it, as Ray Serve and Dynamo do."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from weightcache.client.options import timeout_seconds
from weightcache.engines import hub_copy, starting
from weightcache.engines.arguments import FORMAT
from weightcache.engines.command import Command
from weightcache.engines.dialect import INTERCEPT_VARIABLE, LOAD_FORMAT, MODEL
from weightcache.engines.options import Options
from weightcache.engines.vllm.flags import VLLM
from weightcache.engines.vllm.hooks import HTTP_MODULE, SETTINGS_MODULE, hook
from weightcache.engines.vllm.server import FELL_BACK_VARIABLE
from weightcache.protocol.fingerprint import COMMIT
from weightcache.protocol.sockets import (
    BUILDER_SOCKET_VARIABLE,
    FALLBACK_VARIABLE,
    SOCKET_DIR_VARIABLE,
    SocketDir,
)

_FIELDS = {
    MODEL: "model",
    "--revision": "revision",
    "--tokenizer": "tokenizer",
    "--tokenizer-revision": "tokenizer_revision",
    "--served-model-name": "served_model_name",
}


def install() -> None:
    is_embedded = INTERCEPT_VARIABLE in os.environ
    # A process that only inspects a model has no settings, and need not import them.
    if not (is_embedded or SETTINGS_MODULE in sys.modules):
        return
    hook("EngineArgs").create_model_config = _after_adjusting(hook("create_model_config"))
    hook("EngineArgs").create_engine_config = _and_arriving(_after_adjusting(hook("create_engine_config")))
    if is_embedded or hub_copy.is_in_use():
        # Offline, vLLM would put a folder for the name, and a folder with no weights is no known model.
        hook("get_model_path")
        hook("settings").get_model_path = lambda model, revision=None: model
    starting.disarm(VLLM)


def _after_adjusting(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def adjust_and_read(settings: Any, *arguments: Any, **options: Any) -> Any:
        if INTERCEPT_VARIABLE in os.environ and settings.load_format != FORMAT:
            _attach(settings)
        is_pinned = settings.load_format == FORMAT and COMMIT.fullmatch(settings.revision or "")
        has_other_tokenizer = settings.tokenizer not in (None, settings.model)
        if is_pinned and has_other_tokenizer and not os.path.exists(settings.model):
            # vLLM would look for the model's commit in the tokenizer's repository.
            settings.tokenizer_revision = settings.tokenizer_revision or "main"
        return read(settings, *arguments, **options)

    return adjust_and_read


def _and_arriving(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def read_and_arrive(*arguments: Any, **options: Any) -> Any:
        config = read(*arguments, **options)
        is_ours = config.load_config.load_format == FORMAT or FELL_BACK_VARIABLE in os.environ
        if is_ours and os.environ.get(SOCKET_DIR_VARIABLE) and BUILDER_SOCKET_VARIABLE not in os.environ:
            from weightcache.engines.vllm.takeover import rollout

            rollout.arrive(config)
        if INTERCEPT_VARIABLE in os.environ and hub_copy.is_in_use():
            # Ray Serve makes the config in one process, and uses it in others that are not its children.
            config.model_config.weightcache_hub = _HubCopy(os.environ["HF_HUB_CACHE"])
        if is_ours and HTTP_MODULE in sys.modules:
            # As it stops, vLLM logs the command line, with any key, of whoever else holds its socket.
            # Our runner does, and so does a forked core, which may die meanwhile and so fail the stop.
            hook("http_launcher").find_process_using_port = lambda port: None
        return config

    return read_and_arrive


def _attach(settings: Any) -> None:
    """As the launcher does. A default cannot be told from a choice here, so no flag comes from the cache."""
    given = {flag: value for flag, field in _FIELDS.items() if (value := getattr(settings, field))}
    words = [f"{flag}={value}" for flag, value in given.items()]
    words += [f"--tokenizer-mode={settings.tokenizer_mode}"] * (settings.tokenizer_mode != "auto")
    words += [f"{LOAD_FORMAT}={settings.load_format}"]
    words += ["--skip-tokenizer-init"] * settings.skip_tokenizer_init
    command = Command.find([VLLM.name, "serve", *words])
    assert command
    fallback = os.environ.get(FALLBACK_VARIABLE) == "1"
    start = starting.prepare(command, SocketDir.locate(None), timeout_seconds(None), fallback)
    chosen = Options.parse(VLLM, start.arguments)
    if chosen.get(LOAD_FORMAT) != FORMAT:
        return
    for flag, field in _FIELDS.items():
        if chosen.get(flag) != command.written.get(flag):
            setattr(settings, field, chosen.get(flag))
    settings.load_format, settings.model_loader_extra_config = FORMAT, {"fallback": fallback}
    if hub_copy.is_in_use():
        _HubCopy(os.environ["HF_HUB_CACHE"])


class _HubCopy:
    """Points the hub's client at the cache's copy, in this process and in any that unpickles it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        os.environ.update(HF_HUB_CACHE=folder, HF_HUB_OFFLINE="1")
        constants = hook("hub_constants")  # the client has read its variables already
        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = folder, True

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._folder,)
