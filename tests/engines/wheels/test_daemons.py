"""SGLang's own daemon and loader, running with a stand-in for the weights."""

import os
import signal
from contextlib import ExitStack, suppress

import pytest

from tests.support.processes import children_of, eventually, has_ended, is_running
from tests.support.wheel_nodes import (
    WHEEL_MARKS,
    await_serving,
    save_model,
)
from tests.support.wheels import WheelError
from weightcache.protocol.sockets import SocketDir
from weightcache_daemon.native import folders

pytestmark = WHEEL_MARKS


@pytest.fixture
def hold(tmp_path):
    return tmp_path / "hold"


@pytest.fixture
def start(socket_dir, hold):
    """Starts a node's daemon, and returns its id."""

    def kill(group):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    with ExitStack() as stack:

        def run(here):
            stack.enter_context(folders.fresh(SocketDir(socket_dir), here.ours))
            pid = here.call("start_daemon", here.daemon_words(), hold)
            stack.callback(kill, pid)
            return pid

        yield run


def test_a_daemon_serves_once_every_rank_has_loaded_and_until_one_dies(node, start, hold, socket_dir):
    hold.touch()
    here = node("--tensor-parallel-size=2")
    pid = start(here)
    eventually(lambda: len(children_of(pid)) == 2)
    assert (here.serves(), os.listdir(here.ours.folder)) == (False, [])
    hold.unlink()
    await_serving(here, pid)

    ranks = children_of(pid)
    os.kill(ranks[0], signal.SIGKILL)
    eventually(lambda: has_ended(ranks[0]))
    assert not here.serves()
    eventually(lambda: not any(map(is_running, [pid, *ranks])))
    assert any(here.ours.folder.glob("*.sock"))  # the killed rank's stays
    folders.clear(SocketDir(socket_dir))
    assert not here.ours.folder.exists()


def test_an_engine_attaches_only_with_the_daemons_uid_and_settings(node, start):
    here = node()
    await_serving(here, start(here))
    assert here.attach() == "daemon"
    with pytest.raises(WheelError, match=r"owned by (the current|this) user"):
        here.attach(uid=os.getuid() + 1)
    with pytest.raises(WheelError, match=r"mismatch.*dtype"):
        here.attach("--dtype=float16")


def test_the_engine_cannot_tell_a_fine_tune_but_our_folder_can(node, start, model):
    old = node()
    await_serving(old, start(old))
    words = old.engine_words()
    save_model(model, value=1.0)
    assert old.call("attach", words, os.getuid()) == "daemon"
    assert node().ours.folder != old.ours.folder


def test_sglang_reads_the_disk_with_no_socket_and_fails_on_a_stale_one(node, start):
    here = node()
    assert here.attach() == "disk"  # which is why the launcher stops an engine that loses its daemon early
    pid = start(here)
    await_serving(here, pid)
    (rank,) = children_of(pid)
    os.killpg(pid, signal.SIGKILL)
    eventually(lambda: not is_running(rank))
    assert (len(list(here.ours.folder.glob("*.ready"))), here.serves()) == (1, False)
    with pytest.raises(WheelError, match="refused the connection"):
        here.attach()
