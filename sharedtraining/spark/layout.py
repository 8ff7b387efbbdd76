"""Decides how many workers a fit has, and which examples each one gets."""

import contextlib
import logging
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from sharedtraining.errors import DataError
from sharedtraining.spark.repartition import Numbering, Repartition, Repartitioner, partition_count
from sharedtraining.spark.sources import Partitions, PathSource, RddSource, Source

log = logging.getLogger("sharedtraining")


@dataclass(frozen=True)
class Layout:
    """Counted data, ready to be divided among any number of workers. It is planned for `workers`."""

    source: Source
    sizes: list[int]
    numbering: Numbering
    workers: int
    held_out: tuple[Source, Numbering] | None

    @property
    def largest_share(self) -> int:
        """The examples of the worker that has most."""
        return max(self.sizes) if self.numbering.keeps_partitions else math.ceil(sum(self.sizes) / self.workers)

    @property
    def fingerprint(self) -> str:
        """Equal for two layouts if, as far as counts can tell, they give each example the same id."""
        return f"{zlib.crc32(repr((type(self.source).__name__, self.sizes, self.numbering)).encode()):08x}"

    def recounted(self) -> "Layout":
        """For another launch. Spark plans a DataFrame anew for each job, and cuts files by the cores it has."""
        if isinstance(self.source, RddSource) or self.numbering.keeps_partitions:
            return self
        sizes = _counted(self.source, "training")
        return replace(self, sizes=sizes, numbering=Numbering.consecutive(sizes))

    def repartition(self, workers: int) -> Partitions:
        return self.source.repartition(self.numbering, workers, self.held_out)  # type: ignore[arg-type]


@contextlib.contextmanager
def laid_out(
    source: Source,
    validation: Source | None,
    workers: int,
    batch_size: int,
    mode: Repartition,
    repartitioner: Repartitioner | None,
    workers_for: Callable[[int], int],
) -> Iterator[Layout]:
    """Count the data. Whatever had to be cached for that is dropped on leaving.

    Where it is divided equally, `workers_for` its number of examples has the last word on the `workers`.
    """
    wanted = mode.applies(source.data, workers)
    if wanted and repartitioner is not None:
        source = source.with_data(_custom(repartitioner, source, batch_size, workers))
    equalise = wanted and repartitioner is None
    if not equalise:
        source, workers = _as_it_lies(source, workers)
    if validation is not None and isinstance(source, RddSource) != isinstance(validation, RddSource):
        source, validation = source.as_rdd(), validation.as_rdd()
    with contextlib.ExitStack() as stack:
        source = _hold(stack, source)
        sizes = _counted(source, "training")
        held_out = None
        if validation is not None:
            validation = _hold(stack, validation)
            held_out = validation, Numbering.consecutive(_counted(validation, "validation"))
        workers = workers_for(sum(sizes)) if equalise else workers
        numbering = Numbering.consecutive(sizes) if equalise else Numbering.interleaved(workers)
        yield Layout(source, sizes, numbering, workers, held_out)


def _hold(stack: contextlib.ExitStack, source: Source) -> Source:
    """Files are read once, however often their examples are counted and shuffled."""
    return stack.enter_context(source.held()) if isinstance(source, PathSource) else source


def _counted(source: Source, role: str) -> list[int]:
    sizes = source.sizes()
    if not sum(sizes):
        raise DataError(f"the {role} data is empty")
    return sizes


def _custom(repartitioner: Repartitioner, source: Source, batch_size: int, workers: int) -> Any:
    if type(source) is RddSource:
        per_batch = batch_size * source.data.count() // max(1, sum(source.sizes()))
    else:
        per_batch = 1 if isinstance(source, PathSource) else batch_size
    data = repartitioner(source.data, max(1, per_batch), workers)
    if not hasattr(data, "coalesce"):
        raise TypeError(f"the repartitioner must return the repartitioned data, not {data!r:.80}")
    return data


def _as_it_lies(source: Source, workers: int) -> tuple[Source, int]:
    """One worker for each partition. Surplus partitions are joined without a shuffle, as all must train at once."""
    if partition_count(source.data) > workers:
        source = source.with_data(source.data.coalesce(workers))
    partitions = max(1, partition_count(source.data))
    if partitions < workers:
        log.warning("Training on %d workers, not %d: the data has no more partitions", partitions, workers)
    return source, partitions
