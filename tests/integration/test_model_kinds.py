import signal

from tests.support import kinds
from tests.support.transports import descriptor_transports


@descriptor_transports
def test_five_starts_give_the_same_bits(serve, engine, tmp_path, transport):
    """Decoder, encoder, encoder-decoder, vision, audio and mixture of experts, each start a new process."""
    cold, warm, first, second, third = (engine("from tests.support import kinds") for _ in range(5))
    kinds.save_all(tmp_path)
    others = [f"--component={kind}={tmp_path / kind}" for kind in kinds.KINDS if kind != "model"]
    load = f"kinds.outputs(kinds.from_disk('{tmp_path}', '{'cpu' if transport == 'memfd' else 'cuda'}'))"
    attach = f"models = kinds.attached('{tmp_path}'); kinds.outputs(models)"

    kinds.evict(tmp_path)
    expected = cold.run(load)
    assert len(set(expected.values())) == 6
    keeper = serve(tmp_path / "model", *others, transport=transport)
    assert warm.run(load) == expected
    keeper.ready()
    assert [each.result() for each in (first.begin(attach), second.begin(attach))] == [expected] * 2
    first.kill()
    keeper.stop(signal.SIGKILL)
    assert second.run("kinds.outputs(models)") == expected
    keeper = serve(tmp_path / "model", *others, transport=transport).ready()
    assert third.run(attach) == expected
    if transport == "memfd":
        assert third.run("kinds.outputs_from_the_host_tier()") == expected
    assert "Loading" not in keeper.stop().stdout
