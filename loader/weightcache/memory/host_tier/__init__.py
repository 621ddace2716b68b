"""The host tier: weights in host memory that visit the GPU for a module's forward pass."""

from typing import Literal

from weightcache.errors import SettingsError

Offload = Literal["layers", "whole"]
# The attribute that marks a module which has hooks.
HOOK = "_weightcache_hook"


def check(offload: Offload) -> None:
    """For either tier, so that a slip shows before the tier changes."""
    if offload not in ("layers", "whole"):
        raise SettingsError(f"offload is 'layers' or 'whole', not {offload!r}")
