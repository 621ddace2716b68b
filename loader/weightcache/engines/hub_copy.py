"""A hub cache with no weights, in the shared caches, for engines that cannot reach the hub themselves."""

import logging
import os
import ssl
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from weightcache.engines.arguments import branch_of
from weightcache.engines.options import ON, Options
from weightcache.files import write_if_changed
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import HUB_NAME
from weightcache.protocol.sockets import CACHE_DIR_VARIABLE, STORE_COPY_PREFIX
from weightcache.tuning.caches import OFF

log = logging.getLogger("weightcache")

_PREFIX = f"{STORE_COPY_PREFIX}hub-"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_MAX_BYTES = 64 << 20
_ANSWER_SECONDS = 10  # as long as the hub's client waits
# With other values an engine asks for other files, and transformers makes an empty tokenizer of none.
_TOKENIZER_FLAGS = ("--tokenizer-mode", "--skip-tokenizer-init")


def save(commit: str, models: Iterable[tuple[str, str | None]]) -> None:
    """Copies what a builder has fetched of these names and revisions, and then lists it for the first."""
    snapshots = [_snapshot(*each, _own_cache()) for each in models]
    if not ((copy := _copy_for(commit)) and snapshots[0]):
        return
    names = []
    try:
        for snapshot in filter(None, snapshots):
            refs = (snapshot.parents[1] / "refs").rglob("*")
            for file in (*snapshot.rglob("*"), *(each for each in refs if _text(each) == snapshot.name)):
                if file.is_file() and file.suffix not in _WEIGHTS and file.stat().st_size <= _MAX_BYTES:
                    names.append(str(file.relative_to(snapshot.parents[2])))
                    write_if_changed(copy / names[-1], file.read_bytes())
            # Offline, transformers reads a repository with no config only if this note says that it has none.
            if (snapshot.parents[1] / (note := f".no_exist/{snapshot.name}/config.json")).exists():
                write_if_changed(copy / snapshot.parents[1].name / note, b"")
        listing = copy / f"{snapshots[0].parents[1].name}.files"
        write_if_changed(listing, "\n".join(sorted({*names})).encode())
    except OSError as error:
        log.warning("engines with no route to the hub will lack the config and the tokenizer: %s", error)


def environment_for(options: Options, built_with: Options, source: pb.Source) -> dict[str, str]:
    """Empty for an engine that has the files itself, can ask the hub, or needs other files than these."""
    name, commit, own = source.names[-1], source.revisions[-1], _own_cache()
    if not (copy := _copy_for(commit)):
        return {}
    files = _text(copy / f"{_folder_of(name)}.files").splitlines()
    has_weights = any(each.suffix in _WEIGHTS for each in own.glob(f"{_folder_of(name)}/*/{commit}/*"))
    if has_weights or all((own / each).exists() for each in files) or _hub_answers(name, commit):
        return {}
    if obstacle := _obstacle(options, built_with, source, copy, files):
        log.warning("weightcache: the hub is out of reach, and the cache's copy is of no use: %s", obstacle)
        return {}
    log.warning("weightcache: the hub is out of reach, so the config and the tokenizer come from %s", copy)
    return {"HF_HUB_CACHE": str(copy), "HF_HUB_OFFLINE": "1"}


def tokenizer_revision(tokenizer: str, branch: str, cache: Path | None = None) -> str:
    """vLLM reads another repository at the model's branch, but offline at main. A copy may have either."""
    cache = cache or _own_cache()
    is_copied = cache.name.startswith(_PREFIX) and not _lacks(cache, tokenizer, branch)
    return branch if is_copied or not _is_offline() or _lacks(cache, tokenizer, "main") else "main"


def _obstacle(
    options: Options, built_with: Options, source: pb.Source, copy: Path, files: list[str]
) -> str | None:
    if (revision := options.get("--revision") or "main") not in source.revisions:
        return f"only the hub knows what {revision} is now; give --revision={source.revisions[0]}"
    for flag in (options.dialect.tokenizer, *_TOKENIZER_FLAGS):
        if options.get(flag) != built_with.get(flag):
            return f"give the cache and the engine the same {flag}"
    name, wanted = source.names[-1], options.get(own := "--tokenizer-revision")
    flag = own if wanted or built_with.get(own) else "--revision"
    if (tokenizer := options.get(options.dialect.tokenizer) or name) != name:
        wanted = wanted or tokenizer_revision(tokenizer, branch_of(revision), copy)
    if wanted and options.get("--skip-tokenizer-init") != ON and _lacks(copy, tokenizer, wanted):
        return f"it lacks {tokenizer} at {wanted}; give the cache and the engine the same {flag}"
    gone = (copy / each for each in files if not (copy / each).exists())
    return next((f"{each} is gone; build the cache again" for each in gone), None)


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


def _snapshot(model: str, revision: str | None, cache: Path) -> Path | None:
    """A builder that is offline has a snapshot's path for a name. Any other folder is the user's own."""
    if (path := Path(model).absolute()).exists():
        return path if path.match("models--*/snapshots/*") else None
    repository, revision = cache / _folder_of(model), revision or "main"
    return repository / "snapshots" / (_text(repository / "refs" / revision) or revision)


def _lacks(cache: Path, name: str, revision: str) -> bool:
    snapshot = _snapshot(name, revision, cache) if HUB_NAME.fullmatch(name) else None
    return bool(snapshot and not snapshot.exists())


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text("utf-8", "replace").strip()
    return ""


def _is_offline() -> bool:
    get = os.environ.get
    return (get("HF_HUB_OFFLINE") or get("TRANSFORMERS_OFFLINE") or "").upper() in ("1", "ON", "YES", "TRUE")


def _hub_answers(name: str, commit: str) -> bool:
    if _is_offline():
        return False
    hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    url = f"{hub.rstrip('/')}/{name}/resolve/{commit}/config.json"
    try:
        urlopen(Request(url, method="HEAD"), timeout=_ANSWER_SECONDS).close()
    except HTTPError as error:  # a refusal or a rate limit may be for want of the engine's token
        return error.code < HTTPStatus.INTERNAL_SERVER_ERROR
    except (OSError, HTTPException) as error:  # the engine's client may trust other certificates
        return isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
    return True
