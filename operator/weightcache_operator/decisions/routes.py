"""Why an engine could not be given its keeper's GPUs. It waits and is told, and does not crash."""

from weightcache_operator.api.spec import Access, Naming, Spec
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.gpus import VISIBLE_GPUS, ignores_variable

NO_ROUTE = "NoGPURoute"


def no_route(snapshot: Snapshot, spec: Spec) -> str | None:
    if spec.gpus and spec.gpu_access == "Auto" and snapshot.route_obstacle:
        return snapshot.route_obstacle
    if snapshot.wiring(spec).possible:
        return None
    if spec.in_engine_pod:
        return "under NVIDIA's NRI plugin a sidecar cannot pass its GPUs on; set gpuAccess to Auto"
    return "two pods cannot share a GPU here; use placement Sidecar"


def no_route_to(snapshot: Snapshot, engine: EnginePod, replica: Replica) -> str | None:
    """Its node may have come after the route was chosen, or be unlike the others."""
    spec, node = snapshot.spec_for(engine), snapshot.node_of(replica)
    is_assumed = spec and spec.gpus and spec.gpu_access == "Auto" and snapshot.access is Access.DEVICE_PLUGIN
    is_ignored = snapshot.handover.naming is Naming.UUID and node and ignores_variable(node)
    if not (is_assumed and (is_ignored or snapshot.handover.is_refused)):
        return None
    return (
        f"{replica.name} is on node {replica.node}, whose runtime ignores {VISIBLE_GPUS}; select other "
        "nodes, use DRA or placement Sidecar, or set gpuAccess to DevicePlugin if you have changed that"
    )
