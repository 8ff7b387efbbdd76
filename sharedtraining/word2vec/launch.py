"""What the two modes of word2vec share: their messages, a worker's side of a round, and the driver's."""

import abc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sharedtraining.coordination.group import LaunchEnded, Member, WorkerGroup
from sharedtraining.coordination.messages import Message
from sharedtraining.coordination.task import Connection, Launch, Unreachable, run_task
from sharedtraining.data.scratch import DEFAULT_SCRATCH, Scratch
from sharedtraining.memory import keep_freed_memory
from sharedtraining.word2vec.corpus import Corpus
from sharedtraining.word2vec.settings import Schedule
from sharedtraining.word2vec.vocabulary import Vocabulary

log = logging.getLogger("sharedtraining")


class Begin(Message):
    """The welcome: the vocabulary's arrays, and the round to start from."""

    vocabulary: list[np.ndarray]
    first_round: int


class Joined(Message):
    """A worker's answer to Begin, with the host and port of its shard if it is one."""

    address: tuple[str, int] | None = None


class RoundMark(Message):
    """The head of a round, which has nothing to say."""


@dataclass(frozen=True)
class Task:
    """One worker's view of a launch."""

    connection: Connection
    vocabulary: Vocabulary
    corpus: Corpus
    first_round: int


@dataclass(frozen=True)
class Word2VecWorker:
    """What is sent to the executors. `train` is a worker's side of the mode."""

    schedule: Schedule
    train: Callable[[Task], None]

    def work(
        self, launch: Launch, index: int, sentences: Iterable[pa.ListArray], scratch: Scratch = DEFAULT_SCRATCH
    ) -> Unreachable | None:
        def serve(connection: Connection) -> None:
            begin: Begin = connection.receive()
            vocabulary = Vocabulary.from_arrays(*begin.vocabulary)
            corpus = Corpus(sentences, vocabulary, self.schedule, index, scratch)
            self.train(Task(connection, vocabulary, corpus, begin.first_round))
            connection.receive()  # Stop. To leave before it would look like a loss.

        keep_freed_memory()
        return run_task(launch, index, serve)


class Word2VecLeader(abc.ABC):
    """The driver's side of a mode. A lost worker ends the launch, and the next goes on from `safe_rounds`.

    `on_round` is called with the number of rounds that are done.
    """

    worker: Word2VecWorker

    def __init__(self, vocabulary: Vocabulary, schedule: Schedule):
        self.vocabulary, self.schedule, self.safe_rounds = vocabulary, schedule, 0
        self.on_round: Callable[[int], Any] = lambda _: None
        self._done = 0

    @abc.abstractmethod
    def rounds(self, group: WorkerGroup, joined: Sequence[Joined]) -> Iterator[int]:
        """Train from `safe_rounds` to the end, and yield the rounds that are done."""

    def topology(self, workers: int) -> str:
        return "star"

    def welcome(self) -> Begin:
        return Begin(list(self.vocabulary.to_arrays()), self.safe_rounds)

    def lead(self, group: WorkerGroup) -> None:
        group.wait_until(lambda: len(group.newcomers()) == group.size)
        group.activate(group.newcomers())
        group.begin_rounds()
        for done in self.rounds(group, [member.ready for member in group.active.values()]):
            self._done = done
            self.on_round(done)

    def where(self) -> str:
        return f"at {self._done / self.schedule.rounds:.0%} of word2vec"

    def progress(self, worker: int) -> int:
        return self.safe_rounds

    def worker_lost(self, member: Member) -> None:
        raise LaunchEnded(f"worker {member.worker} on {member.host} was lost")

    def relaunching(self, workers: int, reason: str, is_resized: bool) -> None:
        share = self.safe_rounds / self.schedule.rounds
        log.warning("Word2vec goes on from %.0f%% with %d workers, as %s", 100 * share, workers, reason)
