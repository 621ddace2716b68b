"""NetworkPolicies that keep strangers from the ports where ranks meet, which authenticate nobody."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise

from weightcache.engines.dialect import Dialect
from weightcache.engines.options import Options, is_known
from weightcache_operator.api import names
from weightcache_operator.api.core import Container, PodBody
from weightcache_operator.api.names import Object
from weightcache_operator.pods.invocations import hides_flags, shown, words_of
from weightcache_operator.pods.ownership import owned_by
from weightcache_operator.pods.parts import containers_of, picked

OURS = {names.ROLE_LABEL: "ports"}
# Linux chooses among these for ZMQ, NCCL and gloo, and for a transfer of KV blocks too.
_EPHEMERAL = range(32768, 61000)
_PORTS = range(1, 65536)


def daemon_policy(leader: PodBody) -> Object:
    members = _alike(leader, names.ROLE_LABEL, names.OWNER_LABEL, names.GROUP_LABEL)
    keepers = (names.STATUS_PORT, names.HTTP_PORT, names.PROBE_PORT)
    return _policy(leader, members, members, [{"protocol": "TCP", "port": port} for port in keepers])


def engine_policy(pod: PodBody, dialect: Dialect) -> Object:
    """A policy can only allow, and a pod need not declare its ports, so this allows all but the ranks'."""
    containers = containers_of(pod["spec"])
    servers = [(at, options) for at in containers for options in shown(pod, at, dialect)]
    given = [options for _, options in servers] or [Options(dialect, ())]
    meeting = {port for each in given for at in dialect.rank_ports.items() for port in _port(each, *at)}
    closed = {port + offset for port in meeting for offset in range(dialect.rank_port_count)}
    if servers and not any(_may_serve_on_any_port(*each) for each in servers):
        named = re.findall(r"\b\d{5}\b", json.dumps(containers))  # in a flag, a variable or a probe
        closed |= set(_EPHEMERAL) - set(map(int, named))
    # A plugin that knows no ranges takes only their first ports, so these are listed by themselves.
    declared = (port for at in containers for port in at.get("ports", ()))
    known = {(at.get("protocol", "TCP"), at["containerPort"]) for at in declared}
    known -= {("TCP", port) for port in meeting}
    known |= {("TCP", port) for each in given for port in _port(each, "--port", dialect.port)}
    bounds = pairwise([0, *sorted(closed.intersection(_PORTS)), _PORTS.stop])
    ranges = [(low + 1, high - 1) for low, high in bounds if high > low + 1]
    ports = [
        *({"protocol": protocol, "port": port} for protocol, port in sorted(known)),
        *({"protocol": "TCP", "port": first, "endPort": last} for first, last in ranges),
        {"protocol": "UDP"},
    ]
    itself = _alike(pod, names.ROLE_LABEL, names.SET_LABEL, names.GROUP_KEY_LABEL, names.WORKER_LABEL)
    # Data-parallel ranks can meet across a set's groups, even while only some have our label.
    return _policy(pod, itself, _alike(pod, names.SET_LABEL), ports)


def _port(options: Options, flag: str, default: int | None) -> Iterator[int]:
    """A variable with more flags may follow the number."""
    found = re.search("(?:^|:)([0-9]{1,5})(?: |$)", options.get(flag) or str(default))
    if found and int(found[1]) in _PORTS:
        yield int(found[1])


def _may_serve_on_any_port(container: Container, options: Options) -> bool:
    """A script may keep a flag in a variable, so the whole container is searched."""
    text = json.dumps([words_of(container), container.get("env")]).replace("_", "-")
    has_unseen_variables = container.get("envFrom") or "KeyRef" in text.replace("secretKeyRef", "")
    return bool(
        any(flag in text for flag in (*options.dialect.peer_flags, "--config"))
        or not is_known((options.get("--port") or "").partition(" ")[0])
        or hides_flags(container, options.dialect)
        or (has_unseen_variables and not all(map(is_known, options.words)))
    )


def _alike(pod: PodBody, *labels: str) -> Object:
    return {"matchLabels": picked(pod["metadata"]["labels"], labels)}


def _policy(owner: PodBody, selector: Object, peers: Object, open_ports: list[Object]) -> Object:
    ingress = [{"from": [{"podSelector": peers}]}, {"ports": open_ports}]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owned_by(owner) | {"labels": OURS},
        "spec": {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": ingress},
    }
