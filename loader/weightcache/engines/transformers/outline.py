"""What the registry knows of transformers without importing it."""

from collections.abc import Mapping
from typing import Any

from weightcache.checkpoint.files import CONFIG_FILE
from weightcache.errors import InvalidModelError

NAME = "transformers"
# For `weightcache run`, as transformers imports little until it is asked.
PRELOADS = (
    "transformers.generation.utils",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "weightcache.engines.transformers.model",
)


def check_config(model: str, config: Mapping[str, Any]) -> None:
    """Refuses what a load would."""
    if not config or config.get("quantization_config"):
        fault = "is quantized" if config else f"has no {CONFIG_FILE}"
        raise InvalidModelError(
            f"{model} {fault}, so the transformers engine cannot load it; "
            "use the safetensors engine for the tensors as stored"
        )
