"""Private copies: of everything, with or without a release, and of the tensors that are declared writable."""

import pytest

import weightcache
from tests.support.models import same_tensors
from tests.support.processes import eventually
from tests.support.transports import every_transport


@pytest.fixture
def keeper(serve, assorted_file, transport):
    return serve(assorted_file, "--writable", "float*", "--writable", "scalar", transport=transport).ready()


@every_transport
def test_copies_are_private_and_need_no_lease_and_otherwise_only_declared_tensors_are_copied(
    keeper, assorted
):
    cache = weightcache.attach(keeper.folder, mode="copy")
    assert same_tensors(cache.tensors, assorted)
    assert not any(map(cache.holds, cache.tensors.values()))
    assert cache.tensors["large"].zero_().sum() == 0
    assert (keeper.status().ready, keeper.status().leases) == (True, 0)

    cache = weightcache.attach(keeper.folder)
    assert same_tensors(cache.tensors, assorted)
    private = {name for name, each in cache.tensors.items() if each.numel() and not cache.holds(each)}
    assert private == {name for name in assorted if name.startswith("float")} | {"scalar"}
    assert cache.tensors["scalar"].add_(1) == 3.5
    assert weightcache.attach(keeper.folder).tensors["scalar"] == 2.5


@every_transport
def test_a_release_frees_the_cache_which_is_then_not_ready(keeper, assorted):
    cache = weightcache.attach(keeper.folder, mode="copy", release=True)
    status = keeper.status()
    assert (status.ready, status.stage, status.shards[:]) == (False, "Released", [])
    assert [(each.status, each.reason) for each in status.conditions[::3]] == [(False, "Released")] * 2
    assert keeper.command("status").returncode == 1
    eventually(lambda: keeper.segments() + len(keeper.children()) == 0)
    assert same_tensors(cache.tensors, assorted)
    with pytest.raises(weightcache.UnavailableError, match="released them; `weightcache reload`"):
        weightcache.attach(keeper.folder)
    assert keeper.command("reload").returncode == 0
    assert same_tensors(weightcache.attach(keeper.folder).tensors, assorted)


@every_transport
def test_there_is_no_release_while_another_lease_is_open(keeper, assorted, engine, caplog):
    other = engine()
    other.run("cache = weightcache.attach()")
    assert same_tensors(weightcache.attach(keeper.folder, mode="copy", release=True).tensors, assorted)
    assert "keeps its weights" in caplog.text
    assert keeper.status().ready
    assert other.run("cache.tensors['bool'].tolist()") == [True, False, True]


def test_a_keeper_can_refuse_every_release(serve, assorted_file):
    keeper = serve(assorted_file, "--no-release").ready()
    weightcache.attach(keeper.folder, mode="copy", release=True)
    assert keeper.status().ready


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "clone"}, "'share' or 'copy'"),
        ({"release": True}, "needs mode='copy'"),
        ({"on_loss": "retry"}, "'exit' or 'continue'"),
        ({"rank": -1}, "0 or more"),
    ],
)
def test_bad_options_are_refused(socket_dir, options, message):
    with pytest.raises(weightcache.SettingsError, match=message):
        weightcache.attach(socket_dir, **options)
