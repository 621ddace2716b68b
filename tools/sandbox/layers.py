"""Image layers made from this machine's Python and packages, with no Docker and no registry."""

import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement

from tools.sandbox import CACHE
from weightcache_operator.pods.parts import UNPRIVILEGED_UID

PYTHON = sysconfig.get_python_version()
_STDLIB = f"usr/local/lib/python{PYTHON}"
SITE = f"{_STDLIB}/site-packages"
_WHEEL_LIBRARIES = r"dl|gcc_s|m|pthread|rt|stdc\+\+"  # any wheel may assume these
_NOT_NEEDED = re.compile(r"torch/(include|test|share)/|torch/bin/(?!torch_shm_manager)|\.\./")


class _Layer:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self._names: set[str] = set()

    def add(self, name: str, source: Path, *, only_for: int | None = None) -> None:
        """A file, or a folder with all in it. Anyone may read it, unless it is for one uid."""
        if source.is_dir():
            for child in sorted(source.iterdir()):
                self.add(f"{name}/{child.name}", child)
        elif info := self._entry(name, tarfile.REGTYPE, 0o400 if only_for else 0o755):
            found = source.stat()
            # Bytecode is valid only beside a source with the time that it was made from.
            info.size, info.mtime, info.uid = found.st_size, int(found.st_mtime), only_for or 0
            with source.open("rb") as content:
                self._tar.addfile(info, content)

    def add_folder(self, name: str, mode: int = 0o755) -> None:
        if info := self._entry(name, tarfile.DIRTYPE, mode):
            self._tar.addfile(info)

    def add_link(self, name: str, target: str) -> None:
        if info := self._entry(name, tarfile.SYMTYPE, 0o777):
            info.linkname = target
            self._tar.addfile(info)

    def add_libraries(self, binaries: Iterable[Path]) -> None:
        """The system's shared libraries that these need."""
        listed = subprocess.run(["ldd", "/bin/sh", *binaries], capture_output=True, text=True).stdout
        for library in sorted(set(re.findall(r"\s(/\S+) \(0x", listed))):
            if "site-packages" not in library:
                self.add(f"usr/lib/{os.path.basename(library)}", Path(library))

    def _entry(self, name: str, kind: bytes, mode: int) -> tarfile.TarInfo | None:
        if name in self._names:
            return None
        if "/" in name:
            self.add_folder(str(PurePosixPath(name).parent))
        self._names.add(name)
        info = tarfile.TarInfo(name)
        info.type, info.mode = kind, mode
        return info


def _make(name: str, fill: Callable[[_Layer], None], key: Sequence[str] | None = None) -> Path:
    """A tar file named after its digest. With a key, it is made again only when that or this file changes."""
    folder = CACHE / "layers" / name
    recorded = folder / "key"
    wanted = hashlib.sha256(repr(key).encode() + Path(__file__).read_bytes()).hexdigest()
    if key is None or not recorded.exists() or recorded.read_text() != wanted:
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.iterdir():
            old.unlink()
        partial = folder / "partial"
        with tarfile.open(partial, "w") as tar:
            fill(_Layer(tar))
        with partial.open("rb") as content:
            partial.rename(folder / f"{hashlib.file_digest(content, 'sha256').hexdigest()}.tar")
        recorded.write_text(wanted)
    return next(folder.glob("*.tar"))


def files(name: str, sources: Mapping[str, Path]) -> Path:
    def fill(layer: _Layer) -> None:
        for target, source in sources.items():
            layer.add(target, source)

    return _make(name, fill)


def link(path: str, target: str) -> Path:
    return _make(f"link-{target}", lambda layer: layer.add_link(path, target))


def staged(name: str, write: Callable[[Path], None], key: Sequence[str] | None = None) -> Path:
    """What `write` puts in an empty root folder."""

    def fill(layer: _Layer) -> None:
        with tempfile.TemporaryDirectory() as root:
            write(Path(root))
            for child in Path(root).iterdir():
                layer.add(child.name, child)

    return _make(name, fill, key)


def base(busybox: Path, tini: Path) -> Path:
    def fill(layer: _Layer) -> None:
        layer.add_folder("tmp", 0o1777)
        layer.add_folder("etc")
        layer.add_folder("usr/lib")
        for link, target in {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib"}.items():
            layer.add_link(link, target)
        layer.add("usr/bin/busybox", busybox)
        layer.add("usr/bin/tini", tini)
        for applet in subprocess.check_output([busybox, "--list"], text=True).split():
            layer.add_link(f"usr/bin/{applet}", "busybox")

    return _make("base", fill)


def python() -> Path:
    interpreter = Path(sys.executable).resolve()
    stdlib = Path(sysconfig.get_path("stdlib"))

    def fill(layer: _Layer) -> None:
        layer.add("usr/local/bin/python3", interpreter)
        for child in stdlib.iterdir():
            if not child.name.startswith(("site-packages", "sitecustomize", "test", "config-", "idlelib")):
                layer.add(f"{_STDLIB}/{child.name}", child)
        layer.add_link(f"{_STDLIB}/dist-packages", "site-packages")  # where Debian's Python looks
        layer.add_libraries([interpreter, *stdlib.glob("lib-dynload/*.so")])
        known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
        for name, path in re.findall(rf"(lib(?:{_WHEEL_LIBRARIES})\.so\.\d) .*64.* => (\S+)", known):
            layer.add(f"usr/lib/{name}", Path(path))

    return _make("python", fill, [str(interpreter), sys.version])


def distributions(name: str, wanted: Sequence[str]) -> Path:
    """Installed packages, with all that they require."""
    found = dict(_closure(map(Requirement, wanted), set()))

    def fill(layer: _Layer) -> None:
        binaries = []
        for distribution in found.values():
            for file in distribution.files or ():
                source = Path(str(file.locate()))
                if not _NOT_NEEDED.match(str(file)) and source.exists():
                    layer.add(f"{SITE}/{file}", source)
                    binaries += [source] * (".so" in source.suffixes)
        layer.add_libraries(binaries)

    return _make(name, fill, [PYTHON, *sorted(f"{each.name}=={each.version}" for each in found.values())])


def _closure(
    requirements: Iterable[Requirement], seen: set[str]
) -> Iterator[tuple[str, importlib.metadata.Distribution]]:
    for requirement in requirements:
        if str(requirement) not in seen:
            seen.add(str(requirement))
            distribution = importlib.metadata.distribution(requirement.name)
            yield distribution.name, distribution
            extras = ["", *requirement.extras]
            needed = [
                each
                for each in map(Requirement, distribution.requires or ())
                if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in extras)
            ]
            yield from _closure(needed, seen)


def hub_cache(model: str, folder: str) -> Path:
    """A hub cache with one model. Only a daemon's uid can read the weights, so no engine does."""
    from huggingface_hub import snapshot_download

    snapshot = Path(
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")
    )
    repository = snapshot.parents[1]

    def fill(layer: _Layer) -> None:
        layer.add(f"{folder}/{repository.name}/refs", repository / "refs")
        for file in snapshot.iterdir():
            owner = UNPRIVILEGED_UID if file.suffix == ".safetensors" else None
            layer.add(f"{folder}/{file.relative_to(repository.parent)}", file, only_for=owner)

    return _make("model", fill, [str(snapshot), folder])
