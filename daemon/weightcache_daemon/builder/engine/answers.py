"""The proof's second half: the attached model answers as the loaded one did.

That shows state which no walk of the model reaches, such as a global that its loading has set.
"""

import math
from collections.abc import Sequence
from itertools import combinations, product

from weightcache.errors import InvalidModelError, UnprovenError

REPEATS = 3
# A rank's numbers for one prompt, and those for all prompts.
Answer = Sequence[float]
Answers = Sequence[Answer]
_MARGIN = 4


def check_usable(repeats: Sequence[Answers]) -> None:
    if not all(repeats):
        raise UnprovenError("the model neither completes nor pools text, so its answers cannot be compared")
    numbers = (number for answers in repeats for answer in answers for number in answer)
    if not all(number is not None and math.isfinite(number) for number in numbers):
        raise InvalidModelError("the model answers with NaN; check that its config belongs to these weights")


def check_alike(loaded: Sequence[Answers], attached: Sequence[Answers]) -> None:
    """Bit for bit, unless the engine's kernels do not repeat themselves, as those with atomic sums do not."""
    repeats = (pair for start in (loaded, attached) for pair in combinations(start, 2))
    noise = max(
        (_distance(*each) for one, other in repeats for each in zip(one, other, strict=True)), default=0
    )
    for prompt in range(len(loaded[0])):
        pairs = [(one[prompt], other[prompt]) for one, other in product(loaded, attached)]
        was, now = min(pairs, key=lambda pair: _distance(*pair))
        if _distance(was, now) > _MARGIN * noise:
            before, after = next(pair for pair in zip(was, now, strict=False) if pair[0] != pair[1])
            raise UnprovenError(
                f"the model answers prompt {prompt + 1} with {before} when loaded and {after} when attached, "
                "so its loading does something that cannot be cached; serve it without the cache"
            )


def _distance(one: Answer, other: Answer) -> float:
    return max(abs(first - second) for first, second in zip(one, other, strict=True))
