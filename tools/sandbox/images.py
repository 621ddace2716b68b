"""The images that a sandbox cluster runs: built by Docker for kind, and from layers for a local one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomllib

from image import packages
from tools.sandbox import ROOT, layers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLE = ROOT / "deploy/examples/engine"


@dataclass(frozen=True)
class Image:
    name: str
    dockerfile: Path
    # The Dockerfile's equivalent, from this machine's files. It goes on top of BusyBox and Python.
    layers: Callable[[], Sequence[Path]]
    entrypoint: Sequence[str] = ("python3",)
    env: Mapping[str, str] = field(default_factory=dict)
    # A real build of the Dockerfile, with this name. A local cluster runs it in place of the layers.
    archive: Path | None = None


def operator_layers(pythons: Sequence[str] = (layers.PYTHON,)) -> list[Path]:
    """A local cluster's images have one Python, so by default only that gets packages."""

    def add_requirements(folder: Path) -> None:
        for python in pythons:
            packages.add_requirements(folder / "opt/weightcache/packages", python)
        packages.add_hub(folder / "opt/weightcache/packages")

    def add_own_code(folder: Path) -> None:
        packages.add_own_code(folder / "opt/weightcache/packages")
        packages.add_bytecode(folder / "opt/weightcache/packages")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    own = [ROOT / "loader/weightcache", ROOT / "operator/weightcache_operator"]
    return [
        layers.distributions(
            "operator", [*project["dependencies"], *project["optional-dependencies"]["operator"]]
        ),
        layers.staged(
            f"requirements{len(pythons)}",
            add_requirements,
            key=[*pythons, Path(packages.__file__).read_text()],
        ),
        layers.staged("packages", add_own_code),
        layers.files("operator-code", {f"{layers.SITE}/{package.name}": package for package in own}),
    ]


def _engine_layers() -> list[Path]:
    return [
        layers.distributions("engine", ["torch", "transformers"]),
        layers.hub_cache(MODEL, "opt/hub"),
        layers.files("engine-code", {f"app/{at.name}": at for at in sorted(_EXAMPLE.glob("*.py"))}),
    ]


OPERATOR = Image(
    "weightcache-operator:dev",
    ROOT / "deploy/Dockerfile",
    operator_layers,
    entrypoint=("python3", "-m", "weightcache_operator"),
)
ENGINE = Image(
    "weightcache-example-engine:dev",
    _EXAMPLE / "Dockerfile",
    _engine_layers,
    entrypoint=("python3", "/app/serve.py"),
    # A local cluster has no route to the hub, so the image brings a hub cache.
    env={"HOME": "/tmp", "USER": "engine", "HF_HUB_CACHE": "/opt/hub", "HF_HUB_OFFLINE": "1"},
)
