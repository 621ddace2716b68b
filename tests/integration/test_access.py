"""Other users and other namespaces."""

import re
import sys
from pathlib import Path

import grpc
import pytest

import weightcache
from tests.support.engines import EngineError
from tests.support.models import save_constant
from tests.support.processes import children_of, eventually
from tests.support.transports import descriptor_transports, every_transport
from weightcache.client.lease import Lease
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_MANIFEST
from weightcache.protocol.sockets import SocketDir

ISOLATED = ["unshare", "--pid", "--ipc", "--net", "--mount", "--fork", "--kill-child", "--mount-proc"]
# Another user may be unable to read this checkout, so all is imported first.
USER = """
    import grpc._channel, grpc._simple_stubs, weightcache.memory.devices
    from weightcache_daemon.cli.keeper_commands import command, pb, SocketDir
    from weightcache.client.lease import Lease
    folder = SocketDir.locate(None)
    if weightcache.memory.devices.present_kind() == "cuda":
        import weightcache.memory.transports.ipc, weightcache.memory.transports.vmm

    def become(uid, gid, *groups):
        os.seteuid(0)
        os.setgroups(groups)
        os.setegid(gid)
        os.seteuid(uid)

    def weight():
        return weightcache.attach().tensors["weight"].tolist()
"""
WITH_PID = """
import os, sys
while pid := os.fork():
    if os.waitpid(pid, 0)[0] >= int(sys.argv[1]):
        sys.exit()
if os.getpid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
os._exit(0)
"""


@pytest.fixture
def file(tmp_path, socket_dir):
    socket_dir.chmod(0o755)
    return save_constant(tmp_path / "model.safetensors", 1, 2)


@every_transport
@pytest.mark.usefixtures("as_root")
def test_only_the_configured_users_and_groups_attach(serve, engine, file, transport):
    user = engine(USER)
    keeper = serve(file, "--allow-uid", 1001, "--allow-group", 2001, transport=transport).ready()
    with pytest.raises(EngineError, match="uid 1002 may not attach; start it with --allow-uid 1002"):
        user.run("become(1002, 2002, 2003); weight()")
    for allowed in ("1001, 2002", "1002, 2001", "1002, 2002, 2003, 2001"):
        assert (
            user.run(f"become({allowed}); len(Lease(folder, pb.Acquire(component='model'), 0).ticket)") == 32
        )
    assert user.run("weight()") == [1, 1]
    for order in ("reload", "verify"):
        with pytest.raises(EngineError, match="uid 1002 may not command it"):
            user.run(f"list(command(folder, pb.LeaseFrame({order}=True)))")
    eventually(lambda: keeper.status().leases == 0)


@pytest.mark.usefixtures("as_root")
def test_a_socket_that_someone_has_opened_up_still_refuses(serve, engine, file):
    user, keeper = engine(USER), serve(file).ready()
    with pytest.raises(EngineError, match="Permission denied"):
        user.run("become(1001, 2001); weightcache.attach(timeout=0)")
    for path in keeper.folder.glob("*.sock"):
        path.chmod(0o666)
    with pytest.raises(EngineError, match="uid 1001 may not attach"):
        user.run("weight()")


@every_transport
def test_grpc_gives_a_manifest_and_handles_only_for_an_open_lease(serve, file, transport):
    keeper = serve(file, transport=transport).ready()
    lease = Lease(SocketDir(keeper.folder), pb.Acquire(component="model"), None)
    with grpc.insecure_channel(f"unix:{keeper.folder}/keeper.sock") as channel:
        get = GET_MANIFEST.on(channel)
        assert len(get(pb.ManifestRequest(ticket=lease.ticket)).ipc_handles) == (transport == "ipc")
        other = weightcache.attach(keeper.folder)
        lease.close()
        eventually(lambda: keeper.status().leases == 1)
        for ticket in ("", other.manifest.key.generation, lease.ticket):
            with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                get(pb.ManifestRequest(ticket=ticket))


@descriptor_transports
@pytest.mark.usefixtures("as_root")
def test_descriptors_cross_every_namespace_to_another_user(serve, engine, file, transport):
    isolated = engine(USER, prefix=ISOLATED)
    serve(file, "--allow-uid", 1001, transport=transport).ready()
    kinds = "[os.readlink(f'/proc/self/ns/{kind}') for kind in ('pid', 'ipc', 'net', 'mnt')]"
    ours = {str(path.readlink()) for path in Path("/proc/self/ns").iterdir()}
    assert ours.isdisjoint(isolated.run(kinds))
    assert isolated.run("os.setgroups([]); os.setgid(2001); os.setuid(1001); weight()") == [1, 1]


@every_transport
@pytest.mark.usefixtures("as_root")
def test_equal_pids_trouble_only_ipc_which_says_what_to_share(serve, engine, file, transport):
    keeper = serve(file, transport=transport, prefix=ISOLATED).ready()
    (owner,) = keeper.children()
    owner = children_of(owner)[0] if transport == "ipc" else owner
    pid = re.search(r"NSpid:.*\s(\d+)", Path(f"/proc/{owner}/status").read_text())[1]
    twin = engine(USER, prefix=ISOLATED if pid == "1" else [*ISOLATED, sys.executable, "-c", WITH_PID, pid])
    assert twin.run("os.getpid()") == int(pid)
    if transport == "ipc":
        with pytest.raises(EngineError, match=r"DeviceError: .* share its IPC and PID namespaces"):
            twin.run("weight()")
    else:
        assert twin.run("weight()") == [1, 1]
