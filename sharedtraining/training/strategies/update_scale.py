"""The update scale: the factor by which the mean of the workers' steps falls short of dense training's step.

Dense training averages gradients and then steps. Adam divides by the size of the gradient, and the mean gradient is
smaller than one worker's by as much as the workers disagree. So the mean of N workers' Adam steps must be multiplied
by 1 where their gradients agree, and by up to sqrt(N) where they are independent. Each tensor has its own factor,
measured on a sample of its entries. Under SGD the mean of the steps is the dense step, and the factor is 1.

Over several steps of its own, a worker reaches the minimum along the steepest directions, and scaling that overshoots.
So for a round of H steps the factor is the H-th root.

Decoupled weight decay is the same on all workers and must not be scaled. So it is not sent as an update: the workers
report how much they have decayed, and everyone applies that to the shared weights, which takes it out of the residuals.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from sharedtraining.training.flat import FlatWeights
from sharedtraining.training.optimizer_probe import Behaviour
from sharedtraining.training.strategies.base import ModelView

# Agreement changes slowly, so after the first steps it is measured only now and then, and smoothed.
_PERIOD = 8
_MEMORY = 0.98  # For each step.
_SAMPLES = 64


def row_scales(touchers: np.ndarray, workers: int) -> np.ndarray:
    """For rows of a sparse table that this many workers have moved: from their mean over all workers to a full step.

    Dense training takes a whole step on a row that only one worker has seen. Steps of several are independent.
    """
    return (workers / np.sqrt(touchers)).astype(np.float32)


class Measurement(msgspec.Struct, array_like=True):
    """Sums over `workers`, with a row for each tensor.

    Attributes:
        squares: The squared length of each of the `samples`.
        decay: The share of the weights that decay has removed since the last measurement.
    """

    samples: np.ndarray
    squares: np.ndarray
    decay: np.ndarray
    workers: int

    @classmethod
    def total(cls, measurements: Sequence["Measurement | None"]) -> "Measurement | None":
        fields = [msgspec.structs.astuple(own) for own in measurements if own is not None]
        return cls(*map(sum, zip(*fields, strict=True))) if fields else None  # type: ignore[arg-type]


class Sampler:
    """A worker's side: samples its gradients or steps at places that all workers draw alike, and adds up its decay."""

    def __init__(self, model: ModelView, behaviours: Mapping[str, Behaviour]):
        group_of = {id(parameter): group for group in model.optimizers.groups() for parameter in group["params"]}
        row_of = {name: row for row, name in enumerate(model.local.views)}
        self._sampled: dict[int, tuple[Tensor, Behaviour]] = {}
        self._decayed: list[tuple[int, Tensor, dict[str, Any], float]] = []
        for name, behaviour in behaviours.items():  # Tied parameters share a row.
            if behaviour.normalises and (row := row_of.get(model.state.owner_of(name))) is not None:
                parameter = model.parameters[name]
                self._sampled.setdefault(row, (parameter, behaviour))
                if behaviour.decay:  # A schedule may change `weight_decay` too, so the figure is kept relative to it.
                    group = group_of[id(parameter)]
                    self._decayed.append((row, parameter, group, behaviour.decay / (group.get("weight_decay") or 1)))
        self._shape = len(row_of), _SAMPLES
        self._kept, self._reported = [1.0] * len(row_of), np.zeros(len(row_of))
        self._samples: np.ndarray | None = None

    @contextlib.contextmanager
    def around_step(self, seed: int, measure: bool) -> Iterator[None]:
        """Count an optimizer step's decay and, to `measure`, sample it unless the round has a sample already."""
        kept_now = {}
        for row, parameter, group, share in self._decayed:
            if parameter.grad is not None:
                rate = 1.0 if group.get("lr") is None else float(group["lr"])
                kept_now[row] = 1 - share * rate * group.get("weight_decay", 1)
                self._kept[row] *= kept_now[row]
        if not (measure and self._sampled) or self._samples is not None:
            yield
            return
        draws, samples, stepping = np.random.default_rng(seed).random(self._shape), torch.zeros(self._shape), []
        for row, (parameter, behaviour) in self._sampled.items():
            weights, gradient = parameter.detach(), parameter.grad
            places = torch.from_numpy((draws[row] * weights.numel()).astype(np.int64)).to(weights.device)
            gradient = gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient
            if gradient is not None and behaviour.normalises == "step":
                stepping.append((row, weights, places, weights.take(places) * kept_now.get(row, 1)))
            elif gradient is not None:
                samples[row] = gradient.take(places) + (behaviour.l2 and behaviour.l2 * weights.take(places))
        yield
        for row, weights, places, decayed in stepping:
            samples[row] = weights.take(places) - decayed
        self._samples = samples.numpy()

    def take(self) -> Measurement | None:
        """The measurement of the latest sampled step, if there was one since the last call."""
        samples, self._samples = self._samples, None
        if samples is None:
            return None
        self._reported, self._kept = 1 - np.array(self._kept), [1.0] * len(self._kept)
        return Measurement(samples, np.square(samples, dtype=np.float64).sum(1), self._reported, 1)

    def settle_decay(self, agreed: np.ndarray | None, local: FlatWeights, shared: FlatWeights) -> None:
        """Decay the shared weights as agreed. A worker that has decayed its own less, as when idle, catches up."""
        if agreed is not None:
            shared.multiply(1 - agreed)
            local.multiply((1 - agreed) / (1 - self._reported.astype(np.float32)))
        self._reported = np.zeros(len(self._kept))


class Agreement:
    """The coordinator's side: for each tensor, the share of a worker's squared gradient that all workers share.

    As in Adam's second moment, squares are smoothed and only then divided, so large gradients count most.
    """

    def __init__(self, names: Sequence[str], state: Mapping[str, Sequence[float]]):
        self._names, self._step, self._measurements = names, 0, 0
        self._scales: dict[tuple[int, int], np.ndarray] = {}
        self._common, self._whole = np.array([state.get(name, (0.0, 0.0)) for name in names]).T

    def is_due(self, step: int) -> bool:
        return self._measurements < _PERIOD or step >= self._step + _PERIOD

    def observe(self, measurement: Measurement | None, step: int) -> np.ndarray | None:
        """Returns the workers' mean decay, if there is any."""
        if measurement is None:
            return None
        if not self._whole.any():
            # In the steps before, the optimizer saw the mean gradient, as if all workers agreed. It remembers those.
            mean_square = np.nan_to_num(np.square(measurement.samples / measurement.workers, dtype=np.float64).sum(1))
            self._common = self._whole = (1 - _MEMORY**step) * mean_square
        kept, self._step = _MEMORY ** (max(1, step - self._step) if self._measurements else 1), step
        self._measurements += 1
        if (workers := measurement.workers) > 1:
            # The square of the sum holds each worker's own square, and the products of all pairs of workers.
            pairs = np.square(measurement.samples, dtype=np.float64).sum(1) - measurement.squares
            self._common = kept * self._common + (1 - kept) * np.nan_to_num(pairs / (workers * (workers - 1)))
            self._whole = kept * self._whole + (1 - kept) * np.nan_to_num(measurement.squares / workers)
            self._scales = {}
        return (measurement.decay / workers).astype(np.float32) if measurement.decay.any() else None

    def scales(self, workers: int, steps: int) -> np.ndarray:
        """One worker's gradient over the mean of this many, in length; 1 for a tensor that was never measured."""
        if (workers, steps) not in self._scales:
            common = np.divide(self._common, self._whole, out=np.ones_like(self._whole), where=self._whole > 0).clip(
                0, 1
            )
            self._scales[workers, steps] = ((common + (1 - common) / workers) ** (-0.5 / steps)).astype(np.float32)
        return self._scales[workers, steps]

    def state(self) -> dict[str, list[float]]:
        return dict(zip(self._names, np.stack([self._common, self._whole], 1).tolist(), strict=True))
