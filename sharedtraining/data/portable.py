"""Rows as plain values and arrays, so that one worker can send them to another without pickle."""

from typing import Any

import msgspec
import numpy as np

from sharedtraining.data.rows import Rows, objects
from sharedtraining.data.sparse import SparseRow

Columns = list[tuple[str, int | str | None, bool, np.ndarray]]
"""Each column's field and slot, whether it holds objects, and its values or else the objects' bytes."""

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "SparseRow": SparseRow._make}


def to_columns(rows: Rows) -> Columns:
    """Raises TypeError for objects other than numbers, text, bytes, arrays, and lists or dicts of those."""
    return [
        (*key, False, column)
        if column.dtype != object
        else (*key, True, np.frombuffer(msgspec.msgpack.encode(list(map(_plain, column))), np.uint8))
        for key, column in rows.items()
    ]


def from_columns(columns: Columns) -> Rows:
    return {
        (field, slot): objects(map(_restored, msgspec.msgpack.decode(values.data))) if has_objects else values
        for field, slot, has_objects, values in columns
    }


def _plain(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, float, str, bytes) or (kind is int and -(2**63) <= value < 2**64):
        return value
    if kind in (list, tuple, SparseRow):
        return kind.__name__, list(map(_plain, value))
    if kind is dict:
        return "dict", _plain(list(value.items()))
    if kind is bytearray:
        return "bytearray", value
    if kind is np.ndarray and value.dtype == object:
        return "objects", (value.shape, list(map(_plain, value.flat)))
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmM":
        return "array" if kind is np.ndarray else "scalar", (value.dtype.str, value.shape, value.tobytes())
    raise TypeError(f"the rows hold a {kind.__name__}, which cannot be sent without pickle")


def _restored(plain: Any) -> Any:
    match plain:
        case ["dict", pairs]:
            return dict(_restored(pairs))
        case ["bytearray", content]:
            return bytearray(content)
        case ["objects", [shape, items]]:
            return objects(map(_restored, items)).reshape(shape)
        case ["array" | "scalar" as kind, [dtype, shape, content]]:
            array = np.frombuffer(content, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case [kind, items]:
            return _SEQUENCES[kind](map(_restored, items))
    return plain
