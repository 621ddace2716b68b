from importlib.util import find_spec

import pytest

# These run in an environment of their own, which `make test-sglang` makes.
collect_ignore_glob = [] if find_spec("sglang") else ["*"]


@pytest.fixture
def site(socket_dir, cache_dir):
    """A test that fails shows the end of each log."""
    from tests.sglang.servers import Site

    with Site(
        socket_dir / "a", cache_dir, SGLANG_HOST_IP="127.0.0.1", SGLANG_CPU_OMP_THREADS_BIND="0|0|0|0"
    ) as made:
        yield made
    for log in sorted(socket_dir.glob("*/*.log")):
        print(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}")
