"""The public surface, as lines of text that later releases may only add to.

Most lines offer something. `OWNER requires WHAT` asks something of the user, so it may go but not come.
"""

from tests.compatibility.surface import commands, outputs, protocol, python, schemas, words

PARTS = {
    "python": python.describe,
    "commands": commands.describe,
    "protocol": protocol.describe,
    "crd": schemas.describe_crd,
    "chart": schemas.describe_chart,
    "outputs": outputs.describe,
    "words": words.describe,
}
_REQUIRES = " requires "
_TIGHTNESS = {"maximum": -1, "maxLength": -1, "maxItems": -1, "maxProperties": -1}
_TIGHTNESS |= {"minimum": 1, "minLength": 1, "minItems": 1, "minProperties": 1}


def breaks(before, now):
    lost = [f"gone: {line}" for line in before - now if _REQUIRES not in line]
    demanded = [
        f"new: {line}"
        for line in now - before
        if _REQUIRES in line and line.partition(_REQUIRES)[0] in before and not _is_looser(line, before)
    ]
    return sorted(lost + demanded)


def _is_looser(line, before):
    start, _, limit = line.rpartition(" ")
    sign = _TIGHTNESS.get(start.rpartition(" ")[2])
    earlier = (each.removeprefix(start) for each in before if each.startswith(f"{start} "))
    return bool(sign) and any(sign * float(each) >= sign * float(limit) for each in earlier)
