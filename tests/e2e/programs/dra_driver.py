"""A stand-in for a DRA driver's node plugin. It tells the kubelet that each claim is prepared."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import empty_pb2, unknown_fields

SOCKET = "/var/lib/kubelet/plugins_registry/stand-in-gpu.sock"


def field(number, content):
    assert len(content) < 128  # so that its length takes one byte
    return bytes([number << 3 | 2, len(content)]) + content


def fields(message, number):
    found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [each.data for each in found if each.field_number == number]


def answer(method, request):
    if method.endswith("/GetInfo"):
        info = (b"DRAPlugin", os.environ["DRIVER"].encode(), SOCKET.encode(), b"v1.DRAPlugin")
        return b"".join(field(number, each) for number, each in enumerate(info, 1))
    if method.endswith("Resources"):  # an empty result under each claim's UID
        return b"".join(
            field(1, field(1, fields(claim, 2)[0]) + field(2, b"")) for claim in fields(request, 1)
        )
    return b""


class Handler(grpc.GenericRpcHandler):
    def service(self, call):
        if "Health" not in call.method:
            return grpc.unary_unary_rpc_method_handler(lambda request, _: answer(call.method, request))
        return None


server = grpc.server(ThreadPoolExecutor(2), [Handler()])
server.add_insecure_port(f"unix://{SOCKET}")
server.start()
signal.signal(signal.SIGTERM, lambda *_: server.stop(0))
server.wait_for_termination()
