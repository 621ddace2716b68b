"""Tasks that run beside the scenario. Unlike a TaskGroup's, they end when it does."""

import asyncio


class Tasks:
    def __init__(self):
        self._running = set()
        self._failure = asyncio.get_running_loop().create_future()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def start(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    async def run(self, coroutine):
        """Raises as soon as any task fails, since a dead watch would look like rest."""
        task = self.start(coroutine)
        await asyncio.wait([task, self._failure], return_when=asyncio.FIRST_COMPLETED)
        if self._failure.done():
            raise self._failure.result()
        return task.result()

    def _ended(self, task):
        self._running.discard(task)
        if not task.cancelled() and task.exception() and not self._failure.done():
            self._failure.set_result(task.exception())
