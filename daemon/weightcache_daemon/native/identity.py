"""An engine's daemon may read more than our checkpoint: vLLM prefers Mistral's `consolidated` files."""

from weightcache.caches import key_of
from weightcache.checkpoints.checkpoint import digest_of_files, open_checkpoint
from weightcache.checkpoints.files import Files, reading
from weightcache.checkpoints.stamps import Stamp, digest_of

MISTRAL_CONFIG = "params.json"


def stamp(files: Files) -> str:
    return digest_of([*files.weights.values(), *_others(files).values()])


def digest(files: Files) -> str:
    """The checkpoint's usual one, unless the folder has more."""
    parts = [open_checkpoint(files).digest()]
    for name, found in _others(files).items():
        if name == MISTRAL_CONFIG:
            parts.append(digest_of_files(files.folder, [name]))
        else:
            parts += [name, open_checkpoint(Files(files.folder, {name: found})).digest()]
    return key_of(parts) if parts[1:] else parts[0]


def _others(files: Files) -> dict[str, Stamp]:
    with reading(files.folder):
        paths = sorted([*files.folder.glob("[!.]*.safetensors"), *files.folder.glob(MISTRAL_CONFIG)])
        return {path.name: Stamp.of(path) for path in paths if path.name not in files.weights}
