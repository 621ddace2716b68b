"""Whether a child that has ended starts again, and how soon."""

LONG_RUN_SECONDS = 30.0
HEAD_START_SECONDS = 0.5  # a new standby's start would slow the active engine's first answers
_FIRST_DELAY_SECONDS = 0.25
_LAST_DELAY_SECONDS = 10.0


class Restart:
    ALWAYS = "always"
    ON_FAILURE = "on-failure"
    NEVER = "never"

    ALL = (ALWAYS, ON_FAILURE, NEVER)


def starts_again(policy: str, status: int) -> bool:
    return policy == Restart.ALWAYS or (policy == Restart.ON_FAILURE and status != 0)


def next_delay(last_delay: float, ran_seconds: float) -> float:
    if ran_seconds >= LONG_RUN_SECONDS:
        return 0.0
    return min(max(2 * last_delay, _FIRST_DELAY_SECONDS), _LAST_DELAY_SECONDS)
