"""Models that are more than one checkpoint."""

import pytest

from tests.sglang.servers import SMALL, Server
from tests.vllm.checkpoints import CASES

pytestmark = pytest.mark.long

# A CPU verifies a draft's tokens in Triton's interpreter.
DRAFTING = ["--attention-backend=triton", "--dtype=float32", "--speculative-eagle-topk=1"]
DRAFTING += ["--speculative-num-steps=2", "--speculative-num-draft-tokens=3", "--skip-server-warmup"]


def test_an_adapter_works_over_a_base_that_was_cached_without_it(site, tmp_path):
    CASES["lora"].make(tmp_path)
    arguments = [*SMALL, f"--lora-paths=adapter={tmp_path}/adapter", "--lora-backend=torch_native"]

    def both(server):
        return server.answer(lora_path="adapter"), server.answer()

    adapted, plain = site.from_disk(tmp_path, arguments, both)
    site.keeper(tmp_path, SMALL).ready()
    assert adapted != plain
    assert both(site.server(tmp_path, arguments, ["launch"])) == (adapted, plain)


@pytest.mark.parametrize(("case", "algorithm"), [("draft-model", "STANDALONE"), ("eagle", "EAGLE")])
def test_a_draft_attaches_with_its_target(site, tmp_path, case, algorithm):
    CASES[case].make(tmp_path)
    arguments = [*SMALL, *DRAFTING, f"--speculative-algorithm={algorithm}"]
    arguments.append(f"--speculative-draft-model-path={tmp_path}/draft")
    expected = site.from_disk(tmp_path, arguments, Server.answer)
    site.keeper(tmp_path, arguments).ready()
    server = site.server(tmp_path, arguments, ["launch"])
    assert server.answer() == expected
    assert server.log.count("Attached to") == 2
