"""Averaging mode: each worker trains a full copy, and the driver merges the rows that changed.

A row is merged after about the same number of uses whatever its frequency: the commonest every round, and the rest
every 2, 4, 8, ... rounds. `merging` says how the workers' changes to it become one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.coordination.messages import Message
from sharedtraining.paramserver.table import Table
from sharedtraining.word2vec import kernels
from sharedtraining.word2vec.changes import Adder, Changes
from sharedtraining.word2vec.launch import Joined, RoundMark, Task, Word2VecLeader, Word2VecWorker
from sharedtraining.word2vec.merging import Damper
from sharedtraining.word2vec.sampling_tables import SamplingTables
from sharedtraining.word2vec.settings import Schedule, Settings
from sharedtraining.word2vec.vectors import Vectors
from sharedtraining.word2vec.vocabulary import Vocabulary

_FRAME_REQUESTS = 2048
# A tree solves fewer analogies unless its rows are merged far more often.
_USES_BETWEEN_MERGES, _USES_WITH_TREE = 400, 25
_LEAST_FULL_MERGES = 8
# The driver must see every merged row to damp it, so a mesh adds two hops, and pays only for many workers.
_LARGEST_STAR = 8


class Weights(Message):
    """The table to start from; None at the very start, for which each worker draws the same one itself."""

    table: np.ndarray | None


Arrays = list[np.ndarray]
"""The fields of a `Changes`, as a share or a slice."""


def initial_weights(words: int, settings: Settings) -> np.ndarray:
    """The input rows and then the output rows, padded. They equal sharded mode's."""
    table = Table(words + settings.output_rows(words), settings.dimensions, range(settings.dimensions))
    table.randomise(settings.seed, settings.spread, words)
    return table.padded


def full_period(schedule: Schedule) -> int:
    """Every row is merged at least once in this many rounds."""
    return 1 << max(0, int(math.log2(schedule.rounds / _LEAST_FULL_MERGES)))


class MergeSchedule:
    """When each row is merged, and its expected `uses` between two merges by all workers but one."""

    def __init__(self, tables: SamplingTables, schedule: Schedule, workers: int):
        words = tables.kept_words / schedule.rounds_per_epoch * (workers - 1) / workers
        each_round = np.maximum(np.concatenate([tables.input_uses, tables.output_uses]) * words, 1e-9)
        self._rounds, self._longest = schedule.rounds, full_period(schedule)
        between = _USES_WITH_TREE if schedule.settings.hierarchical else _USES_BETWEEN_MERGES
        self._periods = np.clip(np.exp2(np.floor(np.log2(between / each_round))), 1, self._longest)
        self.uses = each_round * self._periods
        self._due: dict[int, np.ndarray] = {}

    def due(self, done: int) -> np.ndarray:
        """The rows that are merged after this many rounds."""
        period = min(done & -done if done < self._rounds else done, self._longest)
        if period not in self._due:
            self._due[period] = np.flatnonzero(self._periods <= period).astype(np.int32)
        return self._due[period]


class AveragingLeader(Word2VecLeader):
    def __init__(self, vocabulary: Vocabulary, schedule: Schedule):
        super().__init__(vocabulary, schedule)
        self.worker = Word2VecWorker(schedule, train)
        self._weights, self._changed = initial_weights(len(vocabulary), schedule.settings), False

    def topology(self, workers: int) -> str:
        return "star" if workers <= _LARGEST_STAR else "mesh"

    def rounds(self, group: WorkerGroup, joined: Sequence[Joined]) -> Iterator[int]:
        group.send(group.active.values(), Weights(self._weights if self._changed else None))
        tables = SamplingTables(self.vocabulary.counts, self.schedule.settings)
        adder, merges = Adder(self._weights.shape), MergeSchedule(tables, self.schedule, group.size)
        damper = Damper(self._weights, tables, self.schedule.settings.cbow, group.size)

        def add_here(_: int, shares: Iterable[Arrays]) -> None:
            adder.add(Changes(*share) for share in shares)

        for done in range(self.safe_rounds + 1, self.schedule.rounds + 1):
            *_, slices = group.collect(RoundMark, Arrays | None, add_here)
            rows = adder.add(Changes(*own) for own in slices if own)
            damper.apply(adder.sums, rows, adder.energies[rows], self.schedule.rate(done - 1) * merges.uses[rows])
            total = adder.take(rows)
            count = group.fanout.slices
            group.publish(RoundMark(), total.split(count) if done < self.schedule.rounds else [None] * count)
            total.add_to(self._weights)
            self._changed = True
            if done % full_period(self.schedule) == 0:
                self.safe_rounds = done
            yield done

    def vectors(self) -> Vectors:
        words = self.vocabulary.words
        return Vectors(words, self._weights[: len(words), : self.schedule.settings.dimensions].copy())


def train(task: Task) -> None:
    """A worker's side."""
    connection, corpus, schedule, words = task.connection, task.corpus, task.corpus.schedule, len(task.vocabulary)
    connection.send(Joined())
    own = initial_weights(words, schedule.settings)
    if (table := connection.receive().table) is not None:
        own[:] = table
    shared, adder = own.copy(), Adder(own.shape)
    merges = MergeSchedule(corpus.tables, schedule, connection.launch.workers)

    def merge(_: int, shares: Iterable[Arrays]) -> Arrays:
        return list(adder.take(adder.add(Changes(*share) for share in shares)))

    frames = list(corpus.frames(task.first_round, _FRAME_REQUESTS))
    for done in range(task.first_round + 1, schedule.rounds + 1):
        for frame, labels, rate in frames:
            kernels.train(frame, labels, own[:words], own[words:], schedule.settings.cbow, rate)
        shares = Changes.between(own, shared, merges.due(done)).split(connection.route.slices)
        connection.contribute(RoundMark(), shares, Arrays, merge, gathers=False)
        # The next frames are built while the round travels.
        frames = list(corpus.frames(done, _FRAME_REQUESTS)) if done < schedule.rounds else []
        for merged in filter(None, connection.answer(RoundMark, Arrays | None)[1]):
            Changes(*merged).add_to(shared, follower=own)
