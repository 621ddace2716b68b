"""What an uninstall says of the folders that it leaves."""

import asyncio
from unittest.mock import AsyncMock

from tests.support.api import Api
from weightcache_operator import uninstall
from weightcache_operator.api import names
from weightcache_operator.pods.sockets import VOLUME_PREFIX


def test_a_cache_that_was_made_again_is_named_with_the_remedy(monkeypatch, caplog):
    labels = {names.OWNER_NAMESPACE_LABEL: "team", names.OWNER_LABEL: "web-deployment"}
    labels[names.ROLE_LABEL] = names.SOCKETS_ROLE
    api = Api(
        PersistentVolume=[{"metadata": {"name": f"{VOLUME_PREFIX}1", "labels": labels}}],
        WeightCache=[{"metadata": {"name": "web-deployment", "uid": "1"}}],
    )
    api.close = AsyncMock()
    monkeypatch.setattr(uninstall, "connect", AsyncMock(return_value=api))
    asyncio.run(uninstall.run("system", "node-agent"))
    assert "team/web-deployment stay" in caplog.text
    assert "weightcache.io/cache: auto" in caplog.text
