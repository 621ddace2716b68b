"""Stands between a real loader and a real keeper, and makes each look like a later release to the other."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc

from tests.compatibility import wire
from weightcache.protocol import messages as pb
from weightcache.protocol import services
from weightcache.protocol.sockets import SocketDir

METHODS = [each for each in vars(services).values() if isinstance(each, services.Method)]
# Fields 1000 to 1003: a varint, 64 bits, a string and 32 bits.
UNKNOWN_FIELDS = b"\xc0\x3e\x07" + b"\xc9\x3e12345678" + b"\xd2\x3e\x05later" + b"\xdd\x3e1234"


def with_unknown_fields(message):
    """At every depth."""
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for inner in value if field.is_repeated else [value]:
                with_unknown_fields(inner)
    message.MergeFromString(UNKNOWN_FIELDS)
    return message


def unknown_frame():
    return with_unknown_fields(pb.LeaseFrame(version=1))


class Relay:
    """Adds unknown fields to all that passes. A test can set the three hooks to change more."""

    def __init__(self, keeper_folder, folder):
        self.folder = folder
        self.to_keeper = self.to_loader = self.to_caller = lambda message: None
        # Of frames and methods, as they pass.
        self.seen = []
        # Sent with each frame of an unknown kind.
        self.stray_descriptors = []
        self._keeper_folder = keeper_folder

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            target = SocketDir(self._keeper_folder).grpc_target
            channel = stack.enter_context(grpc.insecure_channel(target, services.CHANNEL_OPTIONS))
            pool = stack.enter_context(ThreadPoolExecutor(4))
            server = grpc.server(pool, [self._handler(method, channel) for method in METHODS])
            server.add_insecure_port(SocketDir(self.folder).grpc_target)
            server.start()
            stack.callback(lambda: server.stop(None).wait())
            stack.enter_context(wire.listening(self.folder, self._attend))
            yield self

    def _attend(self, loader):
        with wire.connected(self._keeper_folder) as keeper:
            keeper.settimeout(None)
            back = threading.Thread(target=self._pass_on, args=(keeper, loader, "to_loader"), daemon=True)
            back.start()
            self._pass_on(loader, keeper, "to_keeper")
            back.join()

    def _pass_on(self, source, target, hook):
        """A frame of an unknown kind goes before each but the greeting, which has to say what it wants."""
        is_greeting = hook == "to_keeper"
        with suppress(OSError):
            while True:
                received, descriptors = wire.receive(source)
                try:
                    frame = wire.decoded(received)
                    self.seen.append(frame.WhichOneof("body"))
                    getattr(self, hook)(frame)
                    if not is_greeting:
                        wire.send(target, wire.framed(unknown_frame()), self.stray_descriptors)
                    wire.send(target, wire.framed(with_unknown_fields(frame)), descriptors)
                finally:
                    for descriptor in descriptors:
                        os.close(descriptor)
                is_greeting = False
        wire.hang_up(target)

    def _handler(self, method, channel):
        def changed(reply):
            self.seen.append(method.name)
            self.to_caller(reply)
            return with_unknown_fields(reply)

        def once(request, _):
            return changed(method.on(channel)(with_unknown_fields(request)))

        def stream(request, context):
            replies = method.on(channel)(with_unknown_fields(request))
            if not context.add_callback(replies.cancel):
                replies.cancel()
            with suppress(grpc.RpcError):
                yield from map(changed, replies)

        wrap = grpc.unary_stream_rpc_method_handler if method.streams else grpc.unary_unary_rpc_method_handler
        handler = wrap(
            stream if method.streams else once, method.request.FromString, method.reply.SerializeToString
        )
        return grpc.method_handlers_generic_handler(method.service, {method.name: handler})
