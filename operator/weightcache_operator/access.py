"""Resolves `gpuAccess`, in the same way for the controller and the webhook."""

from weightcache_operator.api.spec import Access, Spec
from weightcache_operator.installation import Installation
from weightcache_operator.kube import Kube


async def resolve_access(
    kube: Kube, installation: Installation, spec: Spec, in_use: str | None
) -> Access | None:
    """`Auto` stays with a route that is in use, so that a new DRA driver restarts no daemon."""
    if not spec.gpus:
        return None
    if spec.gpu_access != "Auto":
        return Access(spec.gpu_access)
    if in_use in list(Access):
        return Access(str(in_use))
    if await kube.get("DeviceClass", None, installation.device_class):
        return Access.DRA
    return Access.DEVICE_PLUGIN if installation.visible_devices else Access.SAME_CONTAINER
