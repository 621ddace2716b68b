import asyncio

import pytest

from weightcache.tasks import within


@pytest.mark.parametrize("turns", range(8))
def test_a_cancellation_is_not_lost_however_near_the_end_of_the_work_it_comes(turns):
    """A keeper that lost one would never act on its SIGTERM."""

    async def caller():
        await within(asyncio.sleep(0), 60)
        await asyncio.Future()

    async def cancel_it():
        task = asyncio.create_task(caller())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        for _ in range(20):
            await asyncio.sleep(0)
        return task.cancelled()

    assert asyncio.run(cancel_it())


def test_work_that_runs_out_of_time_has_ended_when_the_caller_hears():
    async def time_out():
        work = asyncio.create_task(asyncio.sleep(60))
        with pytest.raises(asyncio.TimeoutError):
            await within(work, 0)
        return work.cancelled(), await within(asyncio.sleep(0, "in time"), None)

    assert asyncio.run(time_out()) == (True, "in time")
