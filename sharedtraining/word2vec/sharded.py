"""Sharded mode: every worker is a client of a parameter server, and the first ones are its shards too.

Between two rounds nothing is under way, so snapshots are taken there. At the end each worker fetches some of the rows
and writes them to a Parquet file. No process ever holds all columns of all rows.
"""

import contextlib
import functools
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.coordination.messages import Message
from sharedtraining.coordination.task import Connection
from sharedtraining.data import files, outputs
from sharedtraining.errors import DataError, TrainingError
from sharedtraining.paramserver import snapshots, table
from sharedtraining.paramserver.client import ParameterClient
from sharedtraining.paramserver.shard import Shard
from sharedtraining.transport.addresses import Address, route_to
from sharedtraining.transport.calls import Responder
from sharedtraining.transport.client import UnreachableError
from sharedtraining.transport.sockets import Keys
from sharedtraining.word2vec import vectors
from sharedtraining.word2vec.changes import require_bounded
from sharedtraining.word2vec.launch import Joined, Task, Word2VecLeader, Word2VecWorker
from sharedtraining.word2vec.operations import INPUTS, OPERATIONS, OUTPUTS, Trainer
from sharedtraining.word2vec.settings import Schedule, Settings
from sharedtraining.word2vec.vocabulary import Vocabulary

_REQUESTS_UNDER_WAY = 4096
_FRAME_REQUESTS = (128, 2048)


class Shards(Message):
    """Every shard's host and port, the snapshot to start from if any, and the directory for the finished vectors."""

    addresses: list[tuple[str, int]]
    snapshot: snapshots.Manifest | None
    vectors: str


class Barrier(Message):
    """A round that only waits for every worker. Its answer may ask the shards to write this snapshot."""

    snapshot: snapshots.Manifest | None = None


@dataclass(frozen=True)
class Sharding:
    """At most `shards` shards, which write to `directory`, a snapshot every `snapshot_seconds`."""

    shards: int
    directory: str
    snapshot_seconds: float

    @property
    def snapshot_directory(self) -> str:
        return f"{self.directory}/snapshot"

    def train(self, task: Task) -> None:
        """A worker's side."""
        connection, vocabulary, schedule = task.connection, task.vocabulary, task.corpus.schedule
        index, workers, driver = connection.index, connection.launch.workers, connection.launch.endpoint.endpoint
        keys, count = Keys(driver.client_keys, driver.client_keys), min(self.shards, workers)
        with contextlib.ExitStack() as stack:
            own = address = None
            if index < count:
                responder = Responder(Address(*[route_to(driver.host)] * 2), driver.config, keys)
                stack.callback(responder.wait)
                stack.callback(responder.stop)
                own, address = Shard(index, count, OPERATIONS, responder.stop), responder.endpoint
                responder.start(own.handle)
            connection.send(Joined((address.host, address.port) if address else None))
            shards: Shards = connection.receive()
            if own is not None:
                own.tables = self._tables(own, len(vocabulary), schedule.settings, shards.snapshot)
            endpoints = [keys.endpoint(host, port, driver.config) for host, port in shards.addresses]
            client = stack.enter_context(contextlib.closing(ParameterClient(endpoints, own=own)))
            _reach(client)
            _meet(connection)
            trainer = Trainer(client, task.corpus.tables, schedule.settings, workers)
            size = int(np.clip(_REQUESTS_UNDER_WAY // workers, *_FRAME_REQUESTS))
            for round_ in range(task.first_round, schedule.rounds):
                trainer.train(task.corpus.frames(round_, size))
                if manifest := _meet(connection).snapshot:
                    if own is not None:
                        snapshots.write(self.snapshot_directory, manifest, own.index, own.tables)
                    _meet(connection)
            rows = table.share(len(vocabulary), index, workers)
            write = functools.partial(_write_vectors, client, vocabulary, rows, schedule.settings.dimensions)
            outputs.write_atomically(f"{shards.vectors}/part-{index:05d}.parquet", write)
            _meet(connection)  # The others may still be reading this worker's shard.

    def _tables(
        self, shard: Shard, words: int, settings: Settings, snapshot: snapshots.Manifest | None
    ) -> dict[str, table.Table]:
        if snapshot is not None:
            return snapshots.read(self.snapshot_directory, snapshot, shard.index, shard.count)
        own = table.share(settings.dimensions, shard.index, shard.count)
        tables = {name: table.Table(*shape, own) for name, shape in _shapes(words, settings).items()}
        tables[INPUTS].randomise(settings.seed, settings.spread)
        return tables


class ShardedLeader(Word2VecLeader):
    """`vectors` is the directory with the result."""

    def __init__(self, vocabulary: Vocabulary, schedule: Schedule, sharding: Sharding):
        super().__init__(vocabulary, schedule)
        self.worker, self._sharding = Word2VecWorker(schedule, sharding.train), sharding
        self._snapshot: snapshots.Manifest | None = None

    def rounds(self, group: WorkerGroup, joined: Sequence[Joined]) -> Iterator[int]:
        addresses = [own.address for own in joined if own.address]
        self.vectors = f"{self._sharding.directory}/vectors-{uuid.uuid4().hex[:8]}"
        group.send(group.active.values(), Shards(addresses, self._snapshot, self.vectors))
        _release(group)
        saved = time.monotonic()
        for done in range(self.safe_rounds + 1, self.schedule.rounds + 1):
            if time.monotonic() - saved >= self._sharding.snapshot_seconds:
                manifest = snapshots.plan(_shapes(len(self.vocabulary), self.schedule.settings), len(addresses))
                _release(group, manifest)
                _release(group)
                snapshots.commit(self._sharding.snapshot_directory, manifest)
                self._snapshot, self.safe_rounds, saved = manifest, done, time.monotonic()
            else:
                _release(group)
            yield done
        _release(group)
        if len(files.find([self.vectors])) != group.size:
            raise DataError(f"{self._sharding.directory} is not the same directory on every executor and the driver")


def _meet(connection: Connection) -> Barrier:
    connection.contribute(Barrier(), [None] * connection.route.slices, None, _nothing)
    return connection.answer(Barrier, None)[0]


def _release(group: WorkerGroup, snapshot: snapshots.Manifest | None = None) -> None:
    """Wait until every worker has come to `_meet`, and let them go on."""
    group.collect(Barrier, None, _nothing)
    group.publish(Barrier(snapshot))


def _nothing(_: int, shares: Iterable[None]) -> None:
    list(shares)


def _shapes(words: int, settings: Settings) -> dict[str, tuple[int, int]]:
    return {INPUTS: (words, settings.dimensions), OUTPUTS: (settings.output_rows(words), settings.dimensions)}


def _reach(client: ParameterClient) -> None:
    try:
        client.shapes()
    except UnreachableError as error:
        raise TrainingError(
            f"executors must reach each other on TransportConfig's port, but there is {error}"
        ) from None


def _write_vectors(
    client: ParameterClient, vocabulary: Vocabulary, rows: range, dimensions: int, stream: pa.NativeFile
) -> None:
    with pq.ParquetWriter(
        stream, vectors.SCHEMA, compression="none", use_dictionary=False, write_statistics=["rank"]
    ) as writer:
        for block in vectors.blocks(rows, dimensions):
            values = client.get_vectors(INPUTS, np.arange(block.start, block.stop))
            require_bounded(np.einsum("ij,ij->i", values, values))
            writer.write_batch(vectors.Vectors(vocabulary.words[block], values).to_batch(block.start))
