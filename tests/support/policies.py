"""Reads a NetworkPolicy as a network plugin would."""


def is_open(policy, port, protocol="TCP"):
    """To any source."""
    return any(
        each["protocol"] == protocol
        and each.get("port", 1) <= port <= each.get("endPort", each.get("port", 65535))
        for rule in policy["spec"]["ingress"]
        if not rule.get("from")
        for each in rule["ports"]
    )
