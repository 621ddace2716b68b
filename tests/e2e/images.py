"""The images that the cluster tests run."""

from dataclasses import replace
from pathlib import Path

from tools.sandbox import layers
from tools.sandbox.images import ENGINE, OPERATOR, Image

_GPU = Path(__file__).parent / "stand_in_gpu"
_SUPPORT = Path(__file__).parents[1] / "support"


def _stand_in_layers():
    def write(root):
        package = root / "opt/stand-in/cuda/bindings"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "driver.py").write_bytes((_GPU / "driver.py").read_bytes())

    return [layers.staged("stand-in-gpu", write)]


def _earlier_layers():
    """Pods mount both releases of vLLM, and this link puts the earlier one on their path."""
    return [*_stand_in_layers(), layers.link("release", "earlier-vllm")]


def _stand_in_tuner_layers():
    own = [*(_SUPPORT / "stand_in_flashinfer").glob("[a-z]*"), _SUPPORT / "warm_ups.py"]
    return [*ENGINE.layers(), layers.files("stand-in-tuner", {f"{layers.SITE}/{at.name}": at for at in own})]


STAND_IN_GPU = Image(
    "weightcache-stand-in-gpu:dev", _GPU / "Dockerfile", _stand_in_layers, env={"PYTHONPATH": "/opt/stand-in"}
)
STAND_IN_TUNER = Image(
    "weightcache-stand-in-tuner:dev",
    _SUPPORT / "stand_in_flashinfer/Dockerfile",
    _stand_in_tuner_layers,
    env={"WARM_UP_FOLDER": "/run/weightcache-caches"},
)
EARLIER_VLLM = replace(STAND_IN_GPU, name="weightcache-stand-in-gpu:earlier", layers=_earlier_layers)
NEXT_OPERATOR = replace(OPERATOR, name="weightcache-operator:next")
IMAGES = [OPERATOR, NEXT_OPERATOR, ENGINE, STAND_IN_GPU, EARLIER_VLLM, STAND_IN_TUNER]
