"""A cache with a target, and that workload's pods."""

import asyncio
import copy

from tests.support.api import Api
from tests.support.snapshots import INSTALLATION, SERVING, bind, cache, engine_body, own
from weightcache_operator.admission.admit import admit
from weightcache_operator.api.spec import Spec
from weightcache_operator.decisions.views import EnginePod

WEB = {"kind": "Deployment", "name": "web"}


def following(**spec):
    return cache().with_spec(Spec.model_validate({"targetRef": WEB, "gpuAccess": "DevicePlugin", **spec}))


class OneCache:
    """A stand-in for the webhook's view of the cluster."""

    def __init__(self, owner):
        self.owner = owner

    async def get(self, namespace, name, is_expected=True):
        return self.owner if name == "llama" else None


def written(name="a", revision=1, spec=None, **container):
    own(body := engine_body(name), f"web-{revision}")
    stock = {
        "image": "vllm/vllm-openai:1",
        "args": ["org/llama"],
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
    }
    body["spec"]["containers"][0] |= stock | copy.deepcopy(container)
    body["spec"] |= copy.deepcopy(spec or {})
    return body


def admitted(body, owner=None, serves_on=None):
    asyncio.run(admit(Api(), OneCache(owner or following()), INSTALLATION, "team", body))
    if serves_on is not None:
        bind(body, f"daemon-{serves_on}", SERVING)
    return EnginePod(body)
