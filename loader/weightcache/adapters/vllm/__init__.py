"""All use of vLLM, for builders and for engines. Importing this package does not import vLLM.

Most of it is private to vLLM, so `check_version` admits only the releases that it is written for.
"""

from weightcache.adapters.vllm.load import Load, check_version
from weightcache.adapters.vllm.load_format import register
from weightcache.adapters.vllm.rank import Rank
from weightcache.adapters.vllm.tuning import Tuner, share_tuning
from weightcache.adapters.vllm.weights import assemble, differences, publication_of

__all__ = [
    "Load",
    "Rank",
    "Tuner",
    "assemble",
    "check_version",
    "differences",
    "publication_of",
    "register",
    "share_tuning",
]
