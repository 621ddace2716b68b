"""A hub cache with no weights, in the shared caches, for engines that cannot reach the hub themselves."""

import logging
import os
import shutil
import ssl
from collections.abc import Iterable
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from weightcache.protocol.fingerprint import HUB_NAME
from weightcache.protocol.sockets import CACHE_DIR_VARIABLE, STORE_COPY_PREFIX
from weightcache.tuning.caches import OFF

log = logging.getLogger("weightcache")

_PREFIX = f"{STORE_COPY_PREFIX}hub-"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_MAX_BYTES = 64 << 20
_ANSWER_SECONDS = 3


def save(commit: str, models: Iterable[str]) -> None:
    """Copies what a builder has fetched. `models` are hub names, or snapshots where it is offline too."""
    if not (copy := _copy_for(commit)):
        return
    try:
        for repository in filter(None, map(_repository, models)):
            for part in ("snapshots", "refs"):
                for file in (repository / part).rglob("*"):
                    if file.is_file() and file.suffix not in _WEIGHTS and file.stat().st_size <= _MAX_BYTES:
                        _place(file, copy / file.relative_to(repository.parent))
    except OSError as error:
        log.warning("engines with no route to the hub will lack the config and the tokenizer: %s", error)


def environment_for(name: str, commit: str) -> dict[str, str]:
    """Empty for an engine that has the whole model, or can ask the hub."""
    copy, own = _copy_for(commit), _own_cache() / _folder_of(name) / "snapshots" / commit
    if not (copy and (copy / _folder_of(name)).is_dir()):
        return {}
    if any(each.suffix in _WEIGHTS for each in own.glob("*")) or _hub_answers(name, commit):
        return {}
    log.warning("weightcache: the hub is out of reach, so the config and the tokenizer come from %s", copy)
    return {"HF_HUB_CACHE": str(copy), "HF_HUB_OFFLINE": "1"}


def is_in_use() -> bool:
    return _own_cache().name.startswith(_PREFIX)


def _copy_for(commit: str) -> Path | None:
    """It can hold a model's code, so it is used only where the folder is named outright, as in a pod."""
    caches = os.environ.get(CACHE_DIR_VARIABLE, "")
    return None if caches in ("", OFF) else Path(os.path.expanduser(caches), _PREFIX + commit).absolute()


def _own_cache() -> Path:
    """The hub's client is not asked, since it reads its variables once, as it is imported."""
    get = os.environ.get
    home = get("HF_HOME") or f"{get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return Path(os.path.expanduser(get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"))


def _folder_of(name: str) -> str:
    return f"models--{name.replace('/', '--')}"


def _repository(model: str) -> Path | None:
    if (path := Path(model)).exists():
        return path.parents[1] if path.parent.name == "snapshots" else None
    return _own_cache() / _folder_of(model) if HUB_NAME.fullmatch(model) else None


def _place(file: Path, target: Path) -> None:
    """Whole or not at all, as other ranks write it too, and engines may be reading."""
    if not (target.exists() and target.read_bytes() == file.read_bytes()):
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{os.urandom(8).hex()}")
        shutil.copyfile(file, draft)
        draft.replace(target)


def _hub_answers(name: str, commit: str) -> bool:
    get = os.environ.get
    if (get("HF_HUB_OFFLINE") or get("TRANSFORMERS_OFFLINE") or "").upper() in ("1", "ON", "YES", "TRUE"):
        return False
    url = (
        f"{(get('HF_ENDPOINT') or 'https://huggingface.co').rstrip('/')}/{name}/resolve/{commit}/config.json"
    )
    try:
        urlopen(Request(url, method="HEAD"), timeout=_ANSWER_SECONDS).close()
    except HTTPError as error:  # a refusal may be for want of the engine's token
        return error.code < HTTPStatus.TOO_MANY_REQUESTS
    except (OSError, HTTPException) as error:  # the engine's client may trust other certificates
        return isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
    return True
