"""The serving engines whose own start builds their cache. Importing this package imports none of them."""

from weightcache.engines.base import Engine
from weightcache.engines.sglang.server import Sglang
from weightcache.engines.vllm.server import Vllm

ENGINES: dict[str, Engine] = {Vllm.name: Vllm(), "vllm-plugin": Vllm(), Sglang.name: Sglang()}
