"""Where the wheel puts its sockets and caches."""

from pathlib import Path

from tests.support.wheel_nodes import WHEEL_MARKS, Node
from weightcache import caches
from weightcache.protocol.sockets import SocketDir

pytestmark = WHEEL_MARKS


def test_sglangs_socket_names_in_a_folder_with_braces(wheel, model, socket_dir, cache_dir):
    here = Node(wheel, model, SocketDir(socket_dir / "{a}"), cache_dir, ())
    (rank,) = here.daemon()["ranks"]
    path = Path(rank["socket"])
    assert (path.parent, path.suffix) == (here.ours.folder, ".sock")
    assert Path(rank["ready_file"]) == path.with_suffix(".ready")
    assert len(path.name) <= here.ours.LONGEST_SOCKET_NAME


def test_compile_caches_go_to_our_folder(node, cache_dir):
    assert Path(node().call("cache_root")).is_relative_to(caches.CacheDir(cache_dir).compiled)
