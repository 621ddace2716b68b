"""Compares what was stored with what was read from it."""


def losses(stored, read, path=""):
    """A phrase for each stored value that was not read as it is. More keys are no loss."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return [
            found
            for key, value in stored.items()
            for found in (
                losses(value, read[key], f"{path}.{key}") if key in read else [f"{path}.{key} is gone"]
            )
        ]
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        pairs = enumerate(zip(stored, read, strict=True))
        return [found for index, pair in pairs for found in losses(*pair, f"{path}[{index}]")]
    return [] if (type(stored), stored) == (type(read), read) else [f"{path} was {stored!r} and is {read!r}"]
