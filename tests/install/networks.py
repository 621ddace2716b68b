"""Runs a command in a new network namespace: `unshare --net python networks.py KIND COMMAND...`."""

import ctypes
import errno
import os
import platform
import socket
import struct
import subprocess
import sys

V4, V6 = "192.0.2.1", "2001:db8::1"
ADDRESSES = {"dual stack": [V4, V6], "IPv6 alone": [V6], "a kernel with no IPv6": [V4]}
_SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
_PR_SET_SECCOMP, _FILTER = 22, 2


def refuse_ipv6_sockets():
    """As a kernel does that was started with ipv6.disable=1, and in gRPC's C code too."""
    load, jump_if, answer = 0x20, 0x15, 0x06
    steps = [
        (load, 0, 0, 0),  # the call's number
        (jump_if, 0, 3, _SOCKET_CALL[platform.machine()]),
        (load, 0, 0, 16),  # its first argument
        (jump_if, 0, 1, socket.AF_INET6),
        (answer, 0, 0, 0x50000 | errno.EAFNOSUPPORT),
        (answer, 0, 0, 0x7FFF0000),  # allowed
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert ctypes.CDLL(None).prctl(_PR_SET_SECCOMP, _FILTER, program, 0, 0) == 0
    assert not socket.has_dualstack_ipv6()


def main(kind, *command):
    addresses = ADDRESSES[kind]
    steps = ["link set lo up", *(f"address add {each} dev lo" for each in addresses)]
    if V4 not in addresses:
        steps.append("address delete 127.0.0.1/8 dev lo")
    subprocess.run(["ip", "-batch", "-"], input="\n".join(steps), text=True, check=True)
    if V6 not in addresses:
        refuse_ipv6_sockets()
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
