"""Turns a model's name into a path on this machine."""

import glob
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from weightcache import hub
from weightcache.checkpoints.files import CONFIG_FILE, local_path, named_by_config, read_index, read_json
from weightcache.errors import ModelNotFoundError, SettingsError, WeightCacheError
from weightcache.protocol.fingerprint import HUB_SCHEME, split_hub_name

# The usual names come first, since some repositories hold the same weights twice.
_WEIGHT_PATTERNS = (["model.safetensors", "model-*.safetensors"], ["*.safetensors"])
_HUB_REFUSALS = (401, 403, 404)


@dataclass(frozen=True)
class Place:
    path: Path
    names: tuple[str, ...]
    revisions: tuple[str, ...] = ()
    # Files outside `path`, and relative to it, that decide which model is meant.
    pointers: tuple[str, ...] = ()


def locate(model: str, with_code: bool, on_download: Callable[[], None], also: Sequence[str] = ()) -> Place:
    """`also` has patterns for more files to download."""
    path = local_path(model)
    if model and os.path.exists(path):
        snapshot = hub.snapshot_in(path)
        return Place(snapshot, (str(path),), pointers=() if snapshot == path else ("../../refs/main",))
    check_hub_name(model)
    on_download()
    return _download(model, [*also, *["*.py"] * with_code])


def check_hub_name(model: str) -> None:
    """For a name that is no local path."""
    if not (
        model.startswith(HUB_SCHEME) or (hub.NAME.fullmatch(model) and not model.endswith(".safetensors"))
    ):
        raise ModelNotFoundError(f"{model!r} is no folder or file that this user can see; check the path")


def _download(model: str, also: Sequence[str]) -> Place:
    name, revision = split_hub_name(model)
    try:
        path = _fetch(name, revision, also)
    except WeightCacheError:
        raise
    except Exception as error:  # the client's errors share no base across its versions
        raise explain_hub_error(model, error) from None
    return Place(path, (name,), tuple(dict.fromkeys([revision or "main", path.name])))


def _fetch(name: str, revision: str | None, also: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    for weights in _WEIGHT_PATTERNS:
        wanted = [*weights, "*config.json", "*.safetensors.index.json", *also]
        path = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
        config = read_json(path / CONFIG_FILE) if (path / CONFIG_FILE).exists() else {}
        if (named := named_by_config(config, path)) or any(path.glob("*.safetensors")):
            break

    def complete(files: Iterable[str]) -> None:
        if absent := [glob.escape(file) for file in set(files) if not (path / file).exists()]:
            snapshot_download(name, revision=path.name, allow_patterns=absent)

    # The config and the index may name files that no pattern takes.
    complete(named)
    complete(read_index(path, named or [each.name for each in path.glob("*")]).values())
    return path


def explain_hub_error(model: str, error: Exception) -> WeightCacheError:
    if isinstance(error, ImportError):
        return SettingsError(f"{model} is no local path, and a hub name needs huggingface_hub installed")
    causes = (error, error.__cause__)
    codes = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    malformed = isinstance(error, ValueError) and not isinstance(error, OSError)
    if malformed or codes.intersection(_HUB_REFUSALS):
        return ModelNotFoundError(
            f"{model} is no local path and the hub does not offer it; "
            "check the name and revision, and set HF_TOKEN if it is private or gated"
        )
    cause = str(error).strip().partition("\n")[0]
    return WeightCacheError(
        f"{model} is no local path and could not be downloaded ({cause}); check the name, the network "
        "and the free disk space",
        reason="DownloadFailed",
    )
