"""The messages between the coordinator and the workers of a fit, in the order in which they occur.

After its Hello, a worker is sent Prepare and answers Ready. From then on the coordinator leads. It sends Load, and
then Train, which starts a run of rounds: in each, every worker sends an Update and gets the Round's answer. Between two
runs it may send Average, ReportRequest, Validate, Switch or Load. Update and Round are the heads of a round, whose
shares and merged slices are the strategy's. At any time it may send Lend, and pass the Loan on to another worker.
"""

import msgspec
import numpy as np

from sharedtraining.coordination.messages import Message
from sharedtraining.data.portable import Columns
from sharedtraining.metrics.loss import LossSum
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies.base import RoundConfig
from sharedtraining.training.strategies.choice import Choice
from sharedtraining.training.strategies.costs import StepShape
from sharedtraining.training.strategies.update_scale import Measurement


class Epoch(msgspec.Struct, array_like=True):
    """What decides the order of an epoch's unused examples. The rest is of its earlier assignments."""

    seed: int
    number: int
    cursors: list[list[int]]
    ranges: list[tuple[int, int, int, int]]


class Prepare(Message):
    """Load the data and build the model."""

    epoch: Epoch


class Ready(Message):
    """The worker's training `examples`, of which some are `left` in the epoch, and its examples for validation.

    `data` and `ids` are its terms of the sums that fingerprint the training data, and which example has which id.
    """

    examples: int
    left: int
    held_out: int
    data: int
    ids: int


class Load(Message):
    """The weights and the TrainingState to start from, the names of the `trained` tensors, and the strategy."""

    tensors: Packed
    state: Packed
    trained: list[str]
    strategy: Choice


class Switch(Message):
    """Go on with another strategy, from the present weights unless there are `tensors`."""

    strategy: Choice
    tensors: Packed | None


class Batches(Message):
    """When the coordinator holds the data: by step of an epoch, its batches.

    `end` is the number of the epoch's steps, once that is known.
    """

    epoch: int
    steps: dict[int, list[Columns]]
    end: int | None


class RoundOrder(msgspec.Struct, array_like=True):
    """What every worker does in one round: steps, and then its Update.

    Attributes:
        steps: For each step, how often the scheduler must have stepped by then.
        loss_limit: For the divergence guard.
        buffer_source: The worker whose buffers all others take.
        backup: Whether it also sends the buffers that only the coordinator needs, in case all workers are lost.
        loads: For each worker that does less, its share of the work of these steps.
        seconds: After which a worker starts no further step, and `grace` how long the last ones are waited for.
    """

    config: RoundConfig
    steps: list[int]
    loss_limit: float | None
    buffer_source: int | None
    backup: bool
    loads: dict[int, float]
    seconds: float | None
    grace: float | None


class Train(Message):
    """Go on with this epoch's present assignment, of so many `steps`. The parts from `first` to `end` are left."""

    epoch: Epoch
    first: int
    end: int
    steps: int
    order: RoundOrder
    validation_loss: float | None


class Lend(Message):
    """Asks a worker to give up its last `parts` of this epoch."""

    epoch: int
    borrower: int
    parts: int


class Loan(Message):
    """The lender's parts from `first` on, which may be none, with their `rows`.

    Attributes:
        offsets, cursors: For the start of each part and the end of the last: its place in the rows, and its key.
        used: The parts that have been trained on.
        refusal: Why this worker's rows cannot be lent.
    """

    lender: int
    borrower: int
    first: int = 0
    rows: Columns = msgspec.field(default_factory=list)
    offsets: np.ndarray = msgspec.field(default_factory=lambda: np.zeros(1, np.int64))
    cursors: list[int] = msgspec.field(default_factory=list)
    used: int = 0
    refusal: str = ""

    @property
    def left(self) -> int:
        return len(self.offsets) - 1 - self.used


class WorkerStats(msgspec.Struct, array_like=True):
    """What one worker has done since its last Update.

    Attributes:
        loss_sum: The sum of the losses of `loss_count` labels.
        parts: Those that its steps covered, of which some were `borrowed`.
        done, cursor: If it took any, its own parts that are now used, and its place in the epoch's order.
        micros: Its microseconds in each of WORKER_PHASES.
        is_over_limit: Whether it ended the round for the divergence guard.
        shape: What its step was like, if that was its first.
        trains_more: Whether the user's code has unfrozen a parameter, or added a group to the optimizer.
    """

    worker: int
    micros: list[int]
    steps: int = 0
    examples: int = 0
    loss_sum: float = 0.0
    loss_count: float = 0.0
    parts: int = 0
    borrowed: int = 0
    done: int = 0
    cursor: int = 0
    threshold: float = 0.0
    density: float = 0.0
    trains_more: bool = False
    is_over_limit: bool = False
    shape: StepShape | None = None

    @property
    def loss(self) -> float:
        return self.loss_sum / (self.loss_count or 1)

    @property
    def busy_seconds(self) -> float:
        """Of its steps, their data included. `round_seconds` are those of the exchange."""
        return sum(self.micros[:2]) * 1e-6

    @property
    def round_seconds(self) -> float:
        return sum(self.micros[2:]) * 1e-6


class Update(Message):
    """A worker's head of a round. `note` is for the strategy."""

    stats: WorkerStats
    note: Measurement | None
    buffers: Packed | None
    backup: Packed | None


class Round(Message):
    """The strategy's note, the buffers that have changed, and the next round's order unless this run is over.

    The `buffer_source` need not take those buffers, as they are its own.
    """

    note: np.ndarray | None
    buffers: Packed | None
    buffer_source: int | None
    order: RoundOrder | None


class Average(Message):
    """Starts a round that finds the mean of the workers' weights, and is both its heads. Workers keep that mean."""

    config: RoundConfig


class ReportRequest(Message):
    """Asks for a Report. After an error it `is_urgent`, and is answered in whatever part of a round."""

    weights: bool
    state: bool
    is_urgent: bool


class Report(Message):
    """The checksum of the shared weights, the tensors that training has changed, and perhaps the TrainingState."""

    checksum: int
    tensors: Packed
    state: Packed | None


class Validate(Message):
    """Score the held-out examples with these tensors, and otherwise the latest Average or the worker's own."""

    tensors: Packed


class Validated(Message):
    """`loss` is None without any examples. For a classifier, `correct` is the weight of the right `decisions`."""

    loss: LossSum | None
    correct: float
    decisions: float
