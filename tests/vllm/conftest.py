from contextlib import ExitStack
from importlib.util import find_spec

import pytest

# These run in an environment of their own, which `make test-vllm` makes.
collect_ignore_glob = [] if find_spec("vllm") else ["*"]


@pytest.fixture
def sites(socket_dir, cache_dir):
    """Makes machines. A test that fails shows the first error and the end of each log."""
    from tests.vllm.servers import Site

    with ExitStack() as stack:
        yield lambda name, caches=cache_dir, **env: stack.enter_context(
            Site(socket_dir / name, caches, **env)
        )
    for log in sorted(socket_dir.glob("*/*.log")):
        text = log.read_text(errors="replace")
        first_error = text.partition(" ERROR ")[2][:6000]
        print(f"--- {log}\n{first_error}\n...\n{text[-3000:]}")


@pytest.fixture
def site(sites):
    return sites("a")
