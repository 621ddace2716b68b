import os

import pytest

from tests.support.processes import run_engine

pytestmark = pytest.mark.gpu


def test_an_engine_without_the_gpu_is_told_so(serve, assorted_file):
    keeper = serve(assorted_file, transport="vmm").ready()
    engine = """
        import json, sys, weightcache
        try:
            weightcache.attach(sys.argv[1])
        except weightcache.DeviceError as error:
            print(json.dumps(str(error)))
    """
    message = run_engine(engine, keeper.folder, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert "no GPU can be used" in message
