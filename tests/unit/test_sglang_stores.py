"""Where the ranks of an SGLang build on one node meet."""

import torch.distributed as dist

from weightcache.engines.sglang import stores


def test_each_port_becomes_a_file_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "init_process_group", dist.init_process_group)  # so that it is put back
    stores.keep_in(str(tmp_path))
    for port in (29500, 29501):
        dist.init_process_group(backend="gloo", init_method=f"tcp://127.0.0.1:{port}", world_size=1, rank=0)
        try:
            assert (tmp_path / str(port)).exists()
        finally:
            dist.destroy_process_group()
