"""What an engine must have in common with its keeper: the GPUs, and for ipc two namespaces."""

from weightcache.client import rpc
from weightcache.errors import DeviceError
from weightcache.memory import devices
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_NAMESPACES
from weightcache.protocol.sockets import SocketDir
from weightcache_daemon.cli.checks.findings import Check, FaultError, Finding, Grade, here
from weightcache_daemon.software import own_namespaces


def gpu(name: str) -> Finding:
    try:
        devices.facts(name)
    except DeviceError as error:
        if isinstance(error.__cause__, ImportError):
            raise FaultError(
                Check.GPU, f"CUDA cannot be called: {error.__cause__}", "install cuda-bindings"
            ) from None
        remedy = here(
            machine=f"put {name} in CUDA_VISIBLE_DEVICES, and start a container with that GPU and its driver",
            pod="remove the pod's own CUDA_VISIBLE_DEVICES; if it has none, the node ignores "
            "NVIDIA_VISIBLE_DEVICES, so choose another gpuAccess in the WeightCache",
        )
        cause = str(error).rpartition("; ")[0] or str(error)
        detail = cause if name in cause else f"the weights are on {name}, and {cause}"
        raise FaultError(Check.GPU, detail, remedy) from None
    return Finding(Check.GPU, Grade.OK, f"this process sees {name}")


def namespaces(folder: SocketDir) -> Finding:
    """A mapping is no proof: across PID namespaces it works until two processes have the same number."""
    theirs = rpc.call(folder, GET_NAMESPACES, pb.NamespacesRequest())
    ours = own_namespaces()
    if not (ours.pid and theirs.pid):
        return Finding(Check.NAMESPACES, Grade.SKIPPED, "the keeper's or this process's cannot be read")
    apart = ["IPC"] * (ours.ipc != theirs.ipc) + ["PID"] * (ours.pid != theirs.pid)
    if not apart:
        return Finding(Check.NAMESPACES, Grade.OK, "the keeper's IPC and PID namespaces are shared")
    remedy = here(
        machine="serve with --transport vmm, which needs neither, or start both containers with "
        "--ipc=host --pid=host",
        pod="use the transport vmm, which needs neither, or delete this pod: the next is wired for ipc",
    )
    detail = f"the ipc transport needs the keeper's {' and '.join(apart)} namespace, and this is in another"
    raise FaultError(Check.NAMESPACES, detail, remedy)
