"""Turns a model's name into a path on this machine."""

import fnmatch
import glob
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from weightcache.checkpoint import hub
from weightcache.checkpoint.files import (
    INDEX_SUFFIX,
    OTHER_FILES,
    entry_among,
    local_path,
    read_index,
    usual_names,
)
from weightcache.errors import ModelNotFoundError, SettingsError, WeightCacheError, explained_by
from weightcache.protocol.fingerprint import (
    HUB_NAME,
    HUB_SCHEME,
    OCI_SCHEME,
    PVC_SCHEME,
    STORE_SCHEMES,
    split_hub_name,
)
from weightcache.protocol.status import Stage
from weightcache_daemon.builder.sources.stores.snapshot import snapshot_of
from weightcache_daemon.settings import Settings

_HUB_REFUSALS = (401, 403, 404)
_TOKEN = "HF_TOKEN, or hub.tokenSecret in a WeightCache"


@dataclass(frozen=True)
class Location:
    path: Path
    names: tuple[str, ...]
    revisions: tuple[str, ...] = ()
    # Files outside `path`, and relative to it, that decide which model is meant.
    pointers: tuple[str, ...] = ()


def locate(settings: Settings, every_file: bool, caches: Path, tell: Callable[..., None]) -> Location:
    model = settings.origin
    _check_mount(settings.name or model, model)
    if model.startswith(STORE_SCHEMES):
        tell(stage=Stage.DOWNLOADING)
        url = model.rstrip("/")
        return Location(snapshot_of(settings, every_file, caches, tell), (model, url, f"{url}/"))
    if model and os.path.exists(root := local_path(model)):
        snapshot = hub.snapshot_in(root)
        path = snapshot / settings.subfolder
        pointers = () if snapshot == root else (os.path.relpath(root / "refs/main", path),)
        return Location(path, (str(root),), pointers=pointers)
    check_hub_name(model)
    tell(stage=Stage.DOWNLOADING)
    name, revision = split_hub_name(model)
    with explained_by(partial(explain_hub_error, model)):
        snapshot = _fetch(name, revision, settings, every_file)
    revisions = tuple(dict.fromkeys([revision or "main", snapshot.name]))
    return Location(snapshot / settings.subfolder, (name,), revisions)


def _check_mount(name: str, model: str) -> None:
    """For a name that the operator has turned into the path `model`."""
    # The API server refuses such a path, but not in an object that it has stored already.
    within = name.removeprefix(PVC_SCHEME).partition("/")[2]
    if name.startswith(PVC_SCHEME) and ".." in Path(os.path.normpath(f"./{within}")).parts:
        raise SettingsError(f"{name} leaves its claim; write the path without ..")
    if name.startswith(OCI_SCHEME) and not os.path.exists(local_path(model)):
        if (path := Path(model)).is_absolute() and path.parent.exists():
            raise ModelNotFoundError(f"{name} has no folder /{path.name}; put the model's files there")
        # An API server with no image volumes drops them from a pod, and says nothing.
        raise ModelNotFoundError(
            f"{name} is not mounted; it needs a Kubernetes cluster with image volumes",
            reason="NoImageVolumes",
        )


def check_hub_name(model: str) -> None:
    """For a name that is no local path."""
    if not (
        model.startswith(HUB_SCHEME) or (HUB_NAME.fullmatch(model) and not model.endswith(".safetensors"))
    ):
        raise ModelNotFoundError(f"{model!r} is no folder or file that this user can see; check the path")


def _fetch(name: str, revision: str | None, settings: Settings, every_file: bool) -> Path:
    """Each kind of weights is tried only for want of the last, as some repositories hold several."""
    from huggingface_hub import snapshot_download

    prefix = glob.escape(f"{settings.subfolder}/") if settings.subfolder else ""

    def download(patterns: Iterable[str], **options: Any) -> Path:
        return Path(snapshot_download(name, allow_patterns=[prefix + each for each in patterns], **options))

    def usual(pickled: bool) -> list[str]:
        return list(map(glob.escape, usual_names(settings.variant, pickled)))

    kinds = [usual(False), *[usual(True)] * (not every_file)]
    if not settings.variant:
        kinds += [[f"*{INDEX_SUFFIX}"], ["model-*.safetensors"], ["*.safetensors"]]
    also = ["*config.json", *OTHER_FILES * every_file, *["*.py"] * settings.trust_remote_code]
    for kind in kinds:
        snapshot = download([*kind, *also], revision=revision, ignore_patterns=f"{prefix}*/*")
        folder, revision = snapshot / settings.subfolder, snapshot.name
        names = [each.name for each in folder.glob("*")]
        entry = entry_among(folder, names, settings.variant, pickles=not every_file)
        if (entry and entry not in usual_names(settings.variant)) or any(
            fnmatch.filter(names, pattern) for pattern in kind
        ):
            break

    def complete(files: Iterable[str]) -> None:
        if absent := [glob.escape(file) for file in set(files) if not (folder / file).exists()]:
            download(absent, revision=revision)

    # The config and the index name files that no pattern takes.
    if entry:
        complete([entry])
        complete(read_index(folder, entry).values() if entry.endswith(".json") else ())
    return snapshot


def explain_hub_error(model: str, error: Exception) -> WeightCacheError:
    if isinstance(error, ImportError):
        return SettingsError(f"{model} is no local path, and a hub name needs huggingface_hub installed")
    replies = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    refusal = next((each for each in replies if getattr(each, "status_code", None) in _HUB_REFUSALS), None)
    if refusal is not None:
        return _explain_refusal(model, refusal)
    if isinstance(error, ValueError) and not isinstance(error, OSError):
        return ModelNotFoundError(f"{model} is no local path, and no hub name either; check it")
    cause = str(error).strip().partition("\n")[0]
    return WeightCacheError(
        f"{model} is no local path and could not be downloaded ({cause}); check the name, the network "
        "and the free disk space",
        reason="DownloadFailed",
    )


def _explain_refusal(model: str, reply: Any) -> ModelNotFoundError:
    """Without a token, the hub answers alike for a private model and for none."""
    has_token, code = "authorization" in reply.request.headers, reply.headers.get("X-Error-Code")
    if code == "GatedRepo" and not (has_token and reply.status_code == 401):
        step = "ask for access on its page, as the owner of" if has_token else "ask for access, and set"
        return ModelNotFoundError(f"{model} is gated; {step} {_TOKEN}", reason="ModelGated")
    if has_token and reply.status_code != 404:
        message = f"the hub refuses the token for {model}; put a valid one that may read it in {_TOKEN}"
        return ModelNotFoundError(message, reason="TokenRefused")
    return ModelNotFoundError(
        f"{model} is no local path and the hub does not offer it; "
        f"check the name and revision, and for a private model {_TOKEN}"
    )
