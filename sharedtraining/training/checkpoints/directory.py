"""A directory of `checkpoint-<sequence>.safetensors`, which one fit at a time writes to."""

import contextlib
import fcntl
import logging
import os
import re
from collections.abc import Iterable, Iterator

from sharedtraining.data import files, outputs, stores
from sharedtraining.errors import TrainingError
from sharedtraining.training.checkpoints import format
from sharedtraining.training.checkpoints.format import Checkpoint, Damaged

log = logging.getLogger("sharedtraining")

KEPT = 3
_NAME = re.compile(r"checkpoint-(\d{6,})\.safetensors")


class CheckpointDirectory:
    def __init__(self, location: str | os.PathLike[str]):
        self.uri = stores.absolute(location).rstrip("/")
        self._newest = 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Refuse a second fit. Where a store has no locks, `add` notices that fit at its first checkpoint."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if stores.is_local(self.uri):
                    os.makedirs(self.uri, exist_ok=True)
                    stack.callback(os.close, descriptor := os.open(self.uri, os.O_RDONLY))
                    try:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        raise self._in_use() from None
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked process may hold a copy.
            yield

    def newest(self, may_write: bool) -> Checkpoint | None:
        """The newest checkpoint that is whole; None if there is none at all."""
        names = _checkpoints_in(files.names_in(self.uri))
        if not names and may_write:
            # HDFS can report a failed listing as a missing directory. One that shows a new file has not failed.
            with outputs.probe(self.uri) as probe:
                if probe.rpartition("/")[2] not in (listing := files.names_in(self.uri)):
                    raise TrainingError(f"cannot list {self.uri}: a file that was just written to it does not show")
                names = _checkpoints_in(listing)
        self._newest = max(map(_sequence, names), default=0)
        for name in reversed(names):
            try:
                return format.read(f"{self.uri}/{name}")
            except Damaged as damage:
                log.warning("Skipping the damaged checkpoint %s/%s: %s", self.uri, name, damage)
        if names:
            raise TrainingError(f"every checkpoint in {self.uri} is damaged; move them away to start again")
        return None

    def add(self, checkpoint: Checkpoint) -> None:
        """Write a new checkpoint, and only then drop the oldest."""
        listing = files.names_in(self.uri)
        names = _checkpoints_in(listing)
        if max(map(_sequence, names), default=0) > self._newest:
            raise self._in_use()
        format.write(f"{self.uri}/checkpoint-{self._newest + 1:06d}.safetensors", checkpoint)
        self._newest += 1
        with contextlib.suppress(TrainingError):  # The next checkpoint tries again.
            ours = [name for name in names if format.metadata_of(f"{self.uri}/{name}")]
            unfinished = [name for name in listing if _NAME.fullmatch(outputs.unfinished_as(name))]
            for name in ours[: 1 - KEPT] + unfinished:
                outputs.remove(f"{self.uri}/{name}")

    def _in_use(self) -> TrainingError:
        return TrainingError(f"another fit is writing checkpoints to {self.uri}; give each its own checkpoint_dir")


def _checkpoints_in(listing: Iterable[str]) -> list[str]:
    return sorted(filter(_NAME.fullmatch, listing), key=_sequence)


def _sequence(name: str) -> int:
    return int(name.partition("-")[2].partition(".")[0])
