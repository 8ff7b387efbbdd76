"""One threshold-encoded update, and its bytes.

On the wire, little-endian: a CRC-32 of all that follows; for each segment its count (uint32), then each magnitude
(float32), then each width (uint8); zeros up to a multiple of 8 bytes; the words of `gaps`, and one
spare word. Both ends know the segments' bounds, so those do not travel.
"""

import zlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sharedtraining.encoding import gaps
from sharedtraining.encoding.buffers import Buffer, primitives
from sharedtraining.jit import kernel

MAX_WEIGHTS = 2**31 - 1


class CorruptMessageError(ValueError):
    """Bytes that are not a whole, valid message for these segments."""


@dataclass(frozen=True)
class Message:
    """Signed positions in a flat buffer, with one magnitude for each segment."""

    entries: np.ndarray
    counts: np.ndarray
    magnitudes: np.ndarray

    def add_to(self, target: Buffer, scale: float | np.ndarray) -> None:
        """`target += scale * self`, in place. The scale is one number, or a float32 for each segment."""
        magnitudes, scale = (
            (self.magnitudes * scale, 1.0) if isinstance(scale, np.ndarray) else (self.magnitudes, scale)
        )
        primitives(target).add(target, self.entries, self.counts, magnitudes, float(scale))

    def split(self, edges: np.ndarray) -> list["Message"]:
        """A message for the segments from each of these `edges` up to the next."""
        starts = np.append(0, self.counts.cumsum(dtype=np.int64))[edges].tolist()
        return [
            Message(self.entries[start:stop], self.counts[first:last], self.magnitudes[first:last])
            for (start, stop), (first, last) in zip(pairwise(starts), pairwise(edges.tolist()), strict=True)
        ]

    def to_bytes(self, bounds: np.ndarray) -> np.ndarray:
        """The wire form, as an array of bytes."""
        widths, spaces = np.empty(len(self.counts), np.uint8), np.empty_like(self.entries)
        bits = gaps.choose_widths(self.entries, self.counts, bounds, spaces, widths)
        wire = np.zeros(_header_size(len(widths)) + 8 * _word_count(bits), np.uint8)
        checksum, counts, magnitudes, stored_widths, words = _fields(wire, len(widths))
        counts[:], magnitudes[:], stored_widths[:] = self.counts, self.magnitudes, widths
        gaps.pack(self.entries, self.counts, spaces, widths, words)
        checksum[0] = zlib.crc32(wire[4:].data)
        return wire

    @classmethod
    def from_bytes(cls, wire: np.ndarray, bounds: np.ndarray) -> "Message":
        """Decode and check an array of bytes. Raises CorruptMessageError; every entry returned lies in its segment."""
        segments = len(bounds) - 1
        if len(wire) < _header_size(segments) + 8 or len(wire) % 8:
            raise CorruptMessageError(f"a message of {len(wire)} bytes is truncated")
        checksum, counts, magnitudes, widths, words = _fields(wire, segments)
        if checksum[0] != zlib.crc32(wire[4:].data):
            raise CorruptMessageError("a message does not match its checksum")
        total = _entry_count(counts, magnitudes, widths)
        if not 0 <= total <= 32 * len(words):
            raise CorruptMessageError("a message's header holds an impossible count, width or magnitude")
        entries = np.empty(total, np.uint32)
        bits = gaps.unpack(words, counts, bounds, widths, entries)
        if bits < 0 or _word_count(bits) != len(words):
            raise CorruptMessageError("a message's entries do not fit its length or the model")
        return cls(entries, counts, magnitudes)


@kernel
def _entry_count(counts: np.ndarray, magnitudes: np.ndarray, widths: np.ndarray) -> int:
    """-1 if a field is out of range."""
    total = 0
    for segment in range(len(counts)):
        if widths[segment] > gaps.MAX_WIDTH or not np.isfinite(magnitudes[segment]):
            return -1
        total += counts[segment]
    return total


def _header_size(segments: int) -> int:
    return (4 + 9 * segments + 7) // 8 * 8


def _word_count(bits: int) -> int:
    return (bits + 63) // 64 + 1


def _fields(wire: np.ndarray, segments: int) -> tuple[np.ndarray, ...]:
    return (
        wire[:4].view(np.uint32),
        wire[4 : 4 + 4 * segments].view(np.uint32),
        wire[4 + 4 * segments : 4 + 8 * segments].view(np.float32),
        wire[4 + 8 * segments : 4 + 9 * segments],
        wire[_header_size(segments) :].view(np.uint64),
    )
