"""Where the stand-ins listen, and how long anything may take."""

import asyncio
from contextlib import asynccontextmanager
from ipaddress import IPv4Network

# Local inside the cluster's network namespace, and nowhere else.
ADDRESSES = IPv4Network("10.201.0.0/16")


class BenchmarkError(Exception):
    """The run cannot give a sound figure."""


def converge_seconds(caches):
    return 120 + 2 * caches


def run_seconds(caches):
    return 900 + 3 * caches


@asynccontextmanager
async def within(seconds, what):
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise BenchmarkError(f"waited {seconds} s for {what}") from None


async def until(check, what, seconds=60):
    async with within(seconds, what):
        while not check():
            await asyncio.sleep(0.1)
