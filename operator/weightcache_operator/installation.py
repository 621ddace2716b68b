"""What the chart tells the controller and the webhook."""

from dataclasses import dataclass


class SetupError(Exception):
    """A program cannot start as it is installed. The message tells the administrator what to change."""


@dataclass(frozen=True)
class Installation:
    operator_image: str
    # The folder on each node under which the node agent makes socket folders.
    node_root: str = ""
    # The administrator's choice: who may create a pod need not be allowed a claim on any class.
    device_class: str = "gpu.nvidia.com"
    # Whether the container runtime honours NVIDIA_VISIBLE_DEVICES.
    visible_devices: bool = True
    # Whether engine pods mount our image, which spares them an init container. None leaves it to a trial.
    image_volumes: bool | None = None
    # The ClusterRole that owns the socket volumes, so that they go with the release.
    volume_owner: str | None = None
    # Whether replicas that span nodes get a NetworkPolicy.
    network_policies: bool = True
    # Empty for all.
    namespaces: tuple[str, ...] = ()
