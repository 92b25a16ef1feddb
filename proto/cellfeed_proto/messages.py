"""Protobuf messages as plain data."""

from typing import Any

from google.protobuf.message import Message


def plain(value: Any) -> Any:
    """A protobuf message as dicts, lists and numbers. Protobuf's own JSON form makes strings of 64-bit integers."""
    if isinstance(value, Message):
        return {field.name: plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | bytes | int | float):
        return value
    return (
        {key: plain(item) for key, item in sorted(value.items())} if hasattr(value, "items") else [*map(plain, value)]
    )
