"""The public messages' field numbers and types, and the gRPC methods."""

from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from tests.compatibility.samples import alternative_to_others, is_repeated
from weightcache.protocol import messages as pb
from weightcache.protocol import services

METHODS = [each for each in vars(services).values() if isinstance(each, services.Method)]


def public_messages():
    """All that a lease frame or a call can hold, which leaves out those between keeper and builder."""
    found = {}
    waiting = [
        pb.LeaseFrame.DESCRIPTOR,
        *(at.DESCRIPTOR for each in METHODS for at in (each.request, each.reply)),
    ]
    while waiting:
        message = waiting.pop()
        if message.full_name not in found:
            found[message.full_name] = message
            waiting += [field.message_type for field in message.fields if field.message_type]
    return [found[name] for name in sorted(found)]


def describe():
    for each in METHODS:
        reply = f"{'stream ' * each.streams}{each.reply.DESCRIPTOR.name}"
        yield f"/{each.service}/{each.name} takes {each.request.DESCRIPTOR.name} and returns {reply}"
    for message in public_messages():
        yield from describe_message(message)


def describe_message(message):
    yield message.full_name
    for field in message.fields:
        named = field.message_type or field.enum_type
        kind = named.name if named else FieldDescriptorProto.Type.Name(field.type)[len("TYPE_") :].lower()
        if oneof := alternative_to_others(field):
            kind += f" in oneof {oneof}"
        elif is_repeated(field) or field.containing_oneof:
            kind = f"{'repeated' if is_repeated(field) else 'optional'} {kind}"
        yield f"{field.full_name} = {field.number}: {kind}"
        for value in field.enum_type.values if field.enum_type else ():
            yield f"{field.enum_type.full_name}.{value.name} = {value.number}"
