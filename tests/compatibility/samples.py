"""Protobuf messages with every field set."""

import base64

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message

from weightcache.protocol import messages as pb

# Each fits only its own type, so that a narrower one would show.
_BASES = {
    Field.TYPE_UINT32: 1 << 31,
    Field.TYPE_UINT64: 1 << 63,
    Field.TYPE_INT32: -(1 << 30),
    Field.TYPE_INT64: -(1 << 62),
    Field.TYPE_DOUBLE: 0.1,
    Field.TYPE_FLOAT: 0.5,
}


def is_repeated(field):
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == Field.LABEL_REPEATED


def is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def alternative_to_others(field):
    """The oneof that it is in, unless that is only protoc's way to say `optional`."""
    oneof = field.containing_oneof
    return oneof.name if oneof and not oneof.name.startswith("_") else None


def samples(kind):
    """By name: one, or one for each choice of its oneof."""
    name = kind.DESCRIPTOR.name
    choices = [field.name for field in kind.DESCRIPTOR.fields if alternative_to_others(field)]
    return {f"{name}.{choice}": fill(kind(), choice) for choice in choices} or {name: fill(kind())}


def fill(message, choice=None):
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        if choice and alternative_to_others(field) and field.name != choice:
            continue
        held = getattr(message, field.name)
        if is_map(field):
            key, value = field.message_type.fields
            if value.message_type:
                fill(held[_scalar(key)])
            else:
                held[_scalar(key)] = _scalar(value)
        elif field.message_type:
            fill(held.add() if is_repeated(field) else held)
        elif is_repeated(field):
            held.extend([_scalar(field)] * 2)
        else:
            setattr(message, field.name, _scalar(field))
    if isinstance(message, pb.LeaseFrame):
        message.version = 1
    return message


def _scalar(field):
    match field.type:
        case Field.TYPE_STRING:
            return field.name
        case Field.TYPE_BYTES:
            return b"\xff" + field.name.encode()
        case Field.TYPE_BOOL:
            return True
        case Field.TYPE_ENUM:
            return field.enum_type.values[-1].number
    return _BASES[field.type] + field.number


def plain(value):
    """As JSON, by field name."""
    if isinstance(value, Message):
        return {field.name: plain(held) for field, held in value.ListFields()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "items"):
        return {str(key): plain(each) for key, each in sorted(value.items())}
    return [plain(each) for each in value]
