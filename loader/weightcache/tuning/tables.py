"""Gives an engine's FlashInfer the tables that its keeper has tuned."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from weightcache.protocol import messages as pb
from weightcache.tuning import caches

if TYPE_CHECKING:
    import torch

log = logging.getLogger("weightcache")


def load(preparation: pb.Preparation, device: torch.device) -> bool:
    """Never raises: an engine without tables is only slower."""
    tuning, folder = preparation.tuning, caches.locate(preparation)
    if not (tuning.verdict.status and folder):
        return False
    try:
        from weightcache.tuning import flashinfer

        with flashinfer.working_on(device):
            for name in tuning.tables:
                flashinfer.load_table(folder.table(tuning.environment, name))
    except Exception as error:  # FlashInfer raises all kinds
        log.warning("not using the keeper's tuning tables: %s: %s", type(error).__name__, error)
        return False
    return True
