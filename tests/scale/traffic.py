"""The controller's requests as the API server counts them, which it does for each FlowSchema."""

import asyncio
import re
from collections import Counter

from tests.scale.api import path_of
from tests.scale.limits import within
from tools.sandbox.cluster import SYSTEM_NAMESPACE, condition

_PREFIX = "scale-controller-"
# The first match wins.
_CLASSES = {
    "leases": (["*"], ["coordination.k8s.io"]),
    "reads": (["get", "list", "watch"], ["*"]),
    "writes": (["*"], ["*"]),
}
_COUNTER = re.compile(
    r"^apiserver_flowcontrol_(?:dispatched|rejected)_requests_total"
    rf'{{flow_schema="{_PREFIX}(\w+)".*}} (\S+)$',
    re.MULTILINE,
)


async def classify(api, account):
    subject = {"kind": "ServiceAccount", "serviceAccount": {"namespace": SYSTEM_NAMESPACE, "name": account}}
    for order, (name, (verbs, groups)) in enumerate(_CLASSES.items()):
        rule = dict(verbs=verbs, apiGroups=groups, resources=["*"], namespaces=["*"], clusterScope=True)
        schema = {
            "apiVersion": "flowcontrol.apiserver.k8s.io/v1",
            "kind": "FlowSchema",
            "metadata": {"name": _PREFIX + name},
            "spec": {
                "matchingPrecedence": 50 + order,
                # The level that any service account gets, so that only the counting changes.
                "priorityLevelConfiguration": {"name": "workload-low"},
                "distinguisherMethod": {"type": "ByUser"},
                "rules": [{"subjects": [subject], "resourceRules": [rule]}],
            },
        }
        await api.create(schema)
        async with within(30, "the API server to take up a FlowSchema"):
            while condition(await api.get(path_of(schema)), "Dangling").get("status") != "False":
                await asyncio.sleep(0.2)


async def count(api):
    counts = Counter()
    for name, value in _COUNTER.findall((await api.send("GET", "/metrics")).decode()):
        counts[name] += int(float(value))
    return counts
