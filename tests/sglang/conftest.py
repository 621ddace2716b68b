from contextlib import ExitStack
from importlib.util import find_spec

import pytest

# These run in an environment of their own, which `make test-sglang` makes.
collect_ignore_glob = [] if find_spec("sglang") else ["*"]


@pytest.fixture
def sites(socket_dir, cache_dir):
    """Makes machines. A test that fails shows the end of each log."""
    from tests.sglang.servers import LOCAL, Site

    with ExitStack() as stack:
        yield lambda name, **env: stack.enter_context(Site(socket_dir / name, cache_dir, **LOCAL, **env))
    for log in sorted(socket_dir.glob("*/*.log")):
        print(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}")


@pytest.fixture
def site(sites):
    return sites("a")
