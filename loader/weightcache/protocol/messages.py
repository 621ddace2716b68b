"""The protobuf message classes, typed by the generated `messages.pyi`.

They are made from a descriptor set in a private pool, because generated stubs refuse any protobuf
older than their compiler and the loader runs with whichever one the engine's image has.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2, message_factory

_files = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("messages.binpb").read_bytes())
globals().update({kind.DESCRIPTOR.name: kind for kind in message_factory.GetMessages(_files.file).values()})
