"""A command over several components goes on past one that fails."""

from collections.abc import Awaitable, Callable, Sequence

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb


class PartlyDoneError(WeightCacheError):
    """The first failure, with what was found for the other components."""

    def __init__(self, error: WeightCacheError, outcomes: Sequence[pb.Outcome]) -> None:
        super().__init__(str(error), reason=error.reason)
        self.outcomes = outcomes


async def for_each(
    components: Sequence[str], act: Callable[[str], Awaitable[list[pb.Outcome]]]
) -> list[pb.Outcome]:
    outcomes, errors = [], []
    for component in components:
        try:
            outcomes += await act(component)
        except WeightCacheError as error:
            errors.append(error)
    if errors:
        raise PartlyDoneError(errors[0], outcomes)
    return outcomes
