"""Holds a partition on the worker's disk, so that it may exceed memory, and reads any rows of it back.

Each example is one fixed-size record. Its objects (text, bytes, ragged arrays, sparse vectors) go to a second file,
and the record says where. Both files are private to this process, have no name, and vanish with it. Rows are read
with `pread` and never mapped, so they do not count as this process's memory.
"""

import contextlib
import os
import pickle
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numba import types

from sharedtraining.data.rows import CHUNK_BYTES, Key, Rows, count, describe, objects, take
from sharedtraining.data.scratch import DEFAULT_SCRATCH, RecordCipher, Scratch
from sharedtraining.errors import DataError, TrainingError
from sharedtraining.jit import kernel

_CACHED_BYTES = 1 << 24  # For small rows, a system call for each would cost a fifth of a small model's step.
_pread: Any = types.ExternalFunction("pread", types.int64(types.int32, types.uintp, types.uintp, types.int64))


@kernel
def _read_records(descriptor: int, index: np.ndarray, size: int, out: np.ndarray) -> bool:
    total = 0
    for i in range(len(index)):
        total += _pread(descriptor, out.ctypes.data + i * size, size, index[i] * size)
    return total == len(out)


@kernel
def _digest_records(words: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = np.uint64(0)
        for i in range(words.shape[1]):
            word = (words[row, i] + np.uint64(i) * np.uint64(0xD6E8FEB86659FD93)) * np.uint64(0x9E3779B97F4A7C15)
            total += (word ^ word >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
        out[row] = total


class Spool:
    """Rows are appended, then read. At most 16 MB are kept in memory.

    Digests read floats as `digest_floats`. They decide the examples' ids, to which checkpoints refer.
    """

    def __init__(self, scratch: Scratch = DEFAULT_SCRATCH, digest_floats: str = "float64"):
        self._digest_floats = np.dtype(digest_floats)
        self._directory = directory = scratch.directory or tempfile.gettempdir()
        self._ciphers = (RecordCipher(), RecordCipher()) if scratch.is_encrypted else None
        with self._disk_errors():
            self._records, self._objects = (tempfile.TemporaryFile(dir=directory) for _ in range(2))  # noqa: SIM115
        self._layout: Rows = {}
        self._record: np.dtype[Any] = np.dtype(np.uint64)
        self._digested = self._record
        self._count = self._object_bytes = 0
        self._cached = np.empty((0, 0), np.uint8)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in (self._records, self._objects):
            with contextlib.suppress(OSError):  # Closing flushes, which fails again on a full disk.
                file.close()

    def __len__(self) -> int:
        return self._count

    @property
    def chunk_rows(self) -> int:
        """About how many rows fill a chunk."""
        return 1 + CHUNK_BYTES // (self._record.itemsize + self._object_bytes // max(1, self._count))

    def append(self, rows: Rows) -> np.ndarray:
        """Store the rows and return a 64-bit digest of each one's content. Their layout must match the first rows'."""
        self._check_layout(rows)
        digests = np.empty(count(rows), np.uint64)
        with self._disk_errors():
            for start in range(0, len(digests), step := self.chunk_rows):
                self._write(take(rows, slice(start, start + step)), digests[start : start + step])
        return digests

    def read(self, index: np.ndarray) -> Rows:
        """The rows at these places, in this order."""
        if len(self._cached) < self._count <= _CACHED_BYTES // self._record.itemsize:
            self._cached = self._stored(np.arange(self._count)).view(np.uint8).reshape(self._count, -1)
        is_cached = len(self._cached) == self._count > 0
        records = self._cached.take(index, 0).ravel().view(self._record) if is_cached else self._stored(index)
        rows = {key: records[str(i)].copy() for i, key in enumerate(self._keys(fixed=True))}
        if keys := self._keys(fixed=False):
            places = records["objects"].tolist()
            blobs = [os.pread(self._objects.fileno(), size, at) for at, size in places]
            values = list(map(pickle.loads, self._crypt_objects(blobs, index)))
            rows.update({key: objects(value[i] for value in values) for i, key in enumerate(keys)})
        return {key: rows[key] for key in self._layout}

    def _stored(self, index: np.ndarray) -> np.ndarray:
        with self._disk_errors():
            self._records.flush()
            self._objects.flush()
        records = np.empty(len(index), self._record)
        if not _read_records(self._records.fileno(), np.ascontiguousarray(index), records.itemsize, records.view("u1")):
            raise TrainingError(f"cannot read the spooled data back from {self._directory}")
        return self._crypt(records, index) if self._ciphers else records

    def _keys(self, fixed: bool) -> list[Key]:
        return [key for key, column in self._layout.items() if (column.dtype != object) == fixed]

    def _write(self, rows: Rows, digests: np.ndarray) -> None:
        records = np.zeros(len(digests), self._record)
        for i, key in enumerate(self._keys(fixed=True)):
            records[str(i)] = rows[key]
        blobs = [pickle.dumps(row) for row in zip(*(rows[key] for key in self._keys(fixed=False)), strict=True)]
        if blobs:  # While it is digested, the record holds its objects' checksum in place of their offset.
            records["objects"] = [(zlib.crc32(blob), len(blob)) for blob in blobs]
        digested = records
        if self._digested != self._record:
            digested = np.zeros(len(records), self._digested)
            digested[:] = records
        _digest_records(digested.view(np.uint64).reshape(len(records), -1), digests)
        places = np.arange(self._count, self._count + len(records))
        if blobs:
            sizes = records["objects"][:, 1]
            records["objects"][:, 0] = self._object_bytes + sizes.cumsum() - sizes
            self._object_bytes += int(sizes.sum())
            self._objects.writelines(self._crypt_objects(blobs, places))
        self._records.write((self._crypt(records, places) if self._ciphers else records).view(np.uint8).data)
        self._count += len(records)

    def _crypt(self, records: np.ndarray, places: np.ndarray) -> np.ndarray:
        assert self._ciphers is not None
        as_bytes = records.view(np.uint8).reshape(len(records), records.itemsize)
        return self._ciphers[0].apply(as_bytes, places).ravel().view(self._record)

    def _crypt_objects(self, blobs: list[bytes], places: np.ndarray) -> list[bytes]:
        return list(map(self._ciphers[1].apply_to_bytes, blobs, places)) if self._ciphers else blobs

    def _check_layout(self, rows: Rows) -> None:
        if not self._layout:
            self._layout = {key: column[:0].copy() for key, column in rows.items()}
            fixed = [self._layout[key] for key in self._keys(fixed=True)]
            members = [(str(i), column.dtype, column.shape[1:]) for i, column in enumerate(fixed)]
            members.append(("objects", np.dtype(np.int64), (2 if len(fixed) < len(rows) else 0,)))
            self._record = np.dtype(members, align=True)
            narrow = [
                (name, self._digest_floats if kind == np.float64 else kind, shape) for name, kind, shape in members
            ]
            self._digested = np.dtype(narrow, align=True)
        if rows.keys() != self._layout.keys():
            first, later = ([describe(key) for key in side] for side in (self._layout, rows))
            raise DataError(f"all examples must have the same parts, but some have {first} and others {later}")
        for key, column in rows.items():
            first_column = self._layout[key]
            if column.shape[1:] != first_column.shape[1:]:
                raise DataError(
                    f"{describe(key)} has the shape {first_column.shape[1:]} in some examples and {column.shape[1:]} "
                    "in others; pad them to one shape, or pass a transform that pads each batch"
                )
            if not np.can_cast(
                column.dtype, first_column.dtype, "same_kind" if first_column.dtype.kind == "f" else "safe"
            ):
                raise DataError(
                    f"{describe(key)} is {first_column.dtype} in some examples and {column.dtype} in others; "
                    "give them all one type"
                )

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"cannot spool the data to {self._directory}: {error.strerror}. "
                "Each worker needs room for its share of the data in Spark's spark.local.dir"
            ) from error
