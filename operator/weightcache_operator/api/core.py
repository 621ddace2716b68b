"""The parts of a pod that we use. They stay JSON at run time, so a user's other fields pass whole."""

from typing import Any, TypedDict


class ObjectMeta(TypedDict, total=False):
    name: str
    namespace: str
    uid: str
    labels: dict[str, str]
    annotations: dict[str, str]
    ownerReferences: list[dict[str, Any]]
    creationTimestamp: str
    deletionTimestamp: str
    deletionGracePeriodSeconds: int


class EnvVar(TypedDict, total=False):
    name: str
    value: str
    valueFrom: dict[str, Any]


class Volume(TypedDict, total=False):
    name: str
    emptyDir: dict[str, str]
    image: dict[str, str]
    secret: dict[str, Any]
    downwardAPI: dict[str, Any]
    persistentVolumeClaim: dict[str, Any]


class VolumeMount(TypedDict, total=False):
    name: str
    mountPath: str
    subPath: str
    readOnly: bool


class Container(TypedDict, total=False):
    name: str
    image: str
    imagePullPolicy: str
    command: list[str]
    args: list[str]
    env: list[EnvVar]
    envFrom: list[dict[str, Any]]
    ports: list[dict[str, Any]]
    volumeMounts: list[VolumeMount]
    resources: dict[str, Any]
    securityContext: dict[str, Any]
    restartPolicy: str
    terminationMessagePath: str
    terminationMessagePolicy: str
    startupProbe: dict[str, Any]
    livenessProbe: dict[str, Any]
    readinessProbe: dict[str, Any]


class PodSpec(TypedDict, total=False):
    containers: list[Container]
    initContainers: list[Container]
    volumes: list[Volume]
    resourceClaims: list[dict[str, str]]
    imagePullSecrets: list[dict[str, str]]
    schedulingGates: list[dict[str, str]]
    readinessGates: list[dict[str, str]]
    nodeName: str
    nodeSelector: dict[str, str]
    affinity: dict[str, Any]
    tolerations: list[dict[str, str]]
    topologySpreadConstraints: list[dict[str, Any]]
    securityContext: dict[str, Any]
    runtimeClassName: str
    restartPolicy: str
    terminationGracePeriodSeconds: int
    automountServiceAccountToken: bool
    enableServiceLinks: bool
    shareProcessNamespace: bool
    hostNetwork: bool
    hostIPC: bool
    hostPID: bool


class PodBody(TypedDict, total=False):
    apiVersion: str
    kind: str
    metadata: ObjectMeta
    spec: PodSpec
    status: dict[str, Any]
