import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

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


@pytest.fixture(scope="session")
def model_infos(tmp_path_factory):
    """vLLM starts one more interpreter to inspect each class of model that its caches do not describe."""
    return tmp_path_factory.mktemp("model-infos")


@pytest.fixture
def site(sites, model_infos):
    made = sites("a")
    own = shutil.copytree(model_infos, Path(made.env["VLLM_CACHE_ROOT"], "modelinfos"))
    yield made
    shutil.copytree(own, model_infos, dirs_exist_ok=True)


@pytest.fixture
def pool():
    """It waits for no request, as one that a failed test has left held ends only with its server."""
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)
