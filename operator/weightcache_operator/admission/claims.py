"""A pod that asks for its GPUs with a ResourceClaimTemplate, as pods do where DRA offers them."""

import re

from weightcache_operator.api import names
from weightcache_operator.api.core import PodBody
from weightcache_operator.api.names import Object
from weightcache_operator.kube import Kube
from weightcache_operator.pods import gpus
from weightcache_operator.pods.engine import engine_containers
from weightcache_operator.pods.parts import UnwirableError, containers_of


async def take_gpu_claim(kube: Kube, device_class: str, namespace: str, pod: PodBody) -> Object:
    """Turn the claim into a plain request, which wiring then replaces. Returns the devices that it chose."""
    spec, engines = pod["spec"], engine_containers(pod)
    if any(map(gpus.asks_for_gpus, engines)):
        return {}
    used = {name for each in engines for name in gpus.claims_of(each)}
    templated = {
        each["name"]: await _devices_of(kube, device_class, namespace, template)
        for each in spec.get("resourceClaims", ())
        if each.get("name") in used and (template := each.get("resourceClaimTemplateName"))
    }
    for_gpus = {name: devices for name, devices in templated.items() if _count(devices, device_class)}
    if len(for_gpus) != 1:
        return {}
    ((name, devices),) = for_gpus.items()
    users = [each for each in containers_of(spec) if name in gpus.claims_of(each)]
    references = (at for each in users for at in each["resources"]["claims"] if at["name"] == name)
    if len(devices["requests"]) > 1 and any("request" in each for each in references):
        return {}  # its containers divide the GPUs among them
    if other := next((each for each in users if each in spec["containers"] and each not in engines), None):
        raise UnwirableError(
            f"container {other['name']} shares the engine's claim {name}: "
            f"add it to {names.CONTAINERS_ANNOTATION}, after the engine"
        )
    spec["resourceClaims"] = [each for each in spec["resourceClaims"] if each.get("name") != name]
    for each in users:
        each["resources"]["claims"] = [at for at in each["resources"]["claims"] if at["name"] != name]
        gpus.reserve(each, _count(devices, device_class))
    return devices


async def _devices_of(kube: Kube, device_class: str, namespace: str, template_name: str) -> Object:
    is_name = re.fullmatch(names.NAME_FORM, template_name)  # the API server checks it only after us
    if is_name and (template := await kube.get("ResourceClaimTemplate", namespace, template_name)):
        return dict(template["spec"]["spec"].get("devices", {}))
    # Without that class, the cluster may serve its templates only under an older API.
    if await kube.get("DeviceClass", None, device_class):
        raise UnwirableError(f"there is no ResourceClaimTemplate {template_name}: create it first")
    return {}


def _count(devices: Object, device_class: str) -> int:
    """0 unless a claim for these gets a fixed number of GPUs, and nothing else."""
    total = 0
    for request in devices.get("requests", ()):
        choices = request.get("firstAvailable") or [request.get("exactly", {})]
        (kind, count), *others = {(each.get("deviceClassName"), each.get("count")) for each in choices}
        if others or kind != device_class or not count:
            return 0
        total += count
    return total
