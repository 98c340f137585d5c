"""The service's messages as dicts."""

from typing import Any

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp


def plain(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would write 64-bit numbers as text."""
    found: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.name == "eval_return" and not message.HasField(field.name):  # Only a job that evaluates has one.
            continue
        if field.name in ("inexact_reasons", "diagnoses"):  # Most runs have none.
            found |= {field.name: list(value)} if value else {}
            continue
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif field.enum_type:
            value = _name_of(field.enum_type, value)
        elif isinstance(value, Timestamp):
            value = value.ToJsonString()
        elif field.message_type:
            value = plain(value) if isinstance(value, Message) else dict(sorted(value.items()))
        found[field.name] = value
    return found


def _name_of(enum: Any, number: int) -> str | None:
    """A state is in capitals, and a role is not."""
    if not (number and number in enum.values_by_number):
        return None
    name = str(enum.values_by_number[number].name).rpartition("_")[2]
    return name.lower() if enum.name == "Role" else name
