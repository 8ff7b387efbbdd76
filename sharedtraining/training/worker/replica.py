"""One worker's copy of the model: takes ordinary optimizer steps on weights that lie in flat buffers."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sharedtraining.data.dataset import DataSet
from sharedtraining.errors import TrainingError
from sharedtraining.model.devices import prepare_device
from sharedtraining.model.feed import Feed
from sharedtraining.model.objective import Objective
from sharedtraining.training.flat import FlatWeights
from sharedtraining.training.serialization import checksum
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.state import TrainingState
from sharedtraining.training.strategies.base import ModelView, RoundConfig, Strategy
from sharedtraining.training.strategies.costs import StepShape, graph_size
from sharedtraining.training.worker.batches import seed_generators
from sharedtraining.training.worker.buffers import BufferSync


@dataclass(frozen=True)
class StepLoss:
    """The loss of one step, and the labels that it is a mean over. For a loss of several terms, the examples.

    A replica's first step also has its `shape`.
    """

    mean: float
    count: float
    shape: StepShape | None = None


class Replica:
    """
    Attributes:
        local: The trained weights with which this model computes. Its parameters are views of them.
        shared: The strategy's copy of them. If it keeps residuals, these are the ones that are equal on all replicas.
        strategy_side: This replica's side of the `strategy`, and `merger` what merges the slice that it may own.
    """

    def __init__(self, spec: TrainingSpec, feed: Feed | None = None, device: str = "cpu"):
        self._spec, self.device = spec, device
        self._state, self._optimizers = spec.model_state(), spec.optimizers()
        prepare_device(device)
        self._state.move_to(device)
        self._autocast = (
            torch.autocast(torch.device(device).type, torch.bfloat16) if spec.autocast else contextlib.nullcontext()
        )
        self.objective = Objective(spec.model, spec.loss, spec.step_fn, feed, device, in_training=True)
        # A model may later replace a parameter with a new object. The optimizers go on holding these first ones.
        self._tensors = self._state.all_tensors()
        self._parameters = {name: t for name, t in self._tensors.items() if isinstance(t, torch.nn.Parameter)}
        self._trained: dict[str, Tensor] = {}
        self._has_stepped = False
        if not spec.model.training:  # Otherwise keep the modes as they are: some layers may be frozen on purpose.
            spec.model.train()

    def load(self, tensors: Mapping[str, Tensor], state: TrainingState, trained: list[str], strategy: Strategy) -> None:
        """Start from these weights with no residual. The `trained` tensors move into the flat buffers."""
        if trained != list(self._trained):
            self._trained = {name: self._tensors[name] for name in trained}
            self.local, self.shared = FlatWeights(self._trained, self.device), FlatWeights(self._trained, self.device)
            for name, parameter in self._trained.items():
                parameter.data = self.local.views[name]
            self._state.restore_views()
            self._addresses = [parameter.data_ptr() for parameter in self._trained.values()]
        self.clear_gradients()
        self._optimizers.set_mode(training=True)
        self._state.load(tensors, self.device)
        self._spec.load_state(state)
        self.local.load(tensors)
        self.shared.copy_from(self.local)
        self._scheduler_steps = state.scheduler_steps
        self._use(strategy)
        self.buffers = BufferSync(self._state, self.device, floats=not strategy.averages_buffers)
        self._groups, held = len(self._optimizers.groups()), set(map(id, self._optimizers.parameters()))
        self._frozen = [
            p
            for name, p in self._parameters.items()
            if id(p) in held and self._state.owner_of(name) not in self._trained
        ]
        self._as_loaded = {name: checksum(tensor) for name, tensor in self._outside_flat_weights().items()}

    def switch(self, strategy: Strategy, tensors: Mapping[str, Tensor] | None = None) -> None:
        """Go on with another strategy, from these trained `tensors` or else the present ones."""
        if tensors is not None:
            self.local.load(tensors)
        if not self.strategy.keeps_residuals:
            self.shared.copy_from(self.local)
        self._use(strategy)

    def checksum(self) -> int:
        """Of the weights that are equal on all replicas."""
        return (self.shared if self.strategy.keeps_residuals else self.local).checksum()

    def train_on(self, batches: Sequence[DataSet], config: RoundConfig) -> StepLoss:
        """One step's forward and backward passes, and the optimizer's step unless the strategy wants the gradients."""
        loss = self._backward(batches)
        self._step(config) if self.strategy.steps_locally else self._reclaim_weights()
        return loss

    def step_on(self, gradients: Mapping[str, Tensor], config: RoundConfig) -> None:
        """The optimizer's step on the gradients that a round has given."""
        for name, gradient in gradients.items():
            parameter = self._parameters[name]
            if gradient.is_sparse or parameter.is_contiguous():
                parameter.grad = gradient.to(self.device)
            else:  # A fused optimizer needs it laid out as the parameter is.
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
        seed_generators(self.device, config.seed, only_torch=True)  # A random optimizer must draw alike everywhere.
        self._step(config)

    def advance_scheduler(self, steps: int, validation_loss: float | None) -> None:
        """Step the schedulers until they have taken this many steps."""
        self._optimizers.step_schedulers(steps - self._scheduler_steps, validation_loss)
        self._scheduler_steps = max(self._scheduler_steps, steps)

    def state(self) -> TrainingState:
        return self._spec.state(self._scheduler_steps, {id(tensor): name for name, tensor in self._tensors.items()})

    def trains_more(self) -> bool:
        """Whether the user's code has unfrozen a parameter, or added a group, that the flat weights do not hold."""
        return (
            any(p.requires_grad and p.numel() for p in self._frozen) or len(self._optimizers.groups()) != self._groups
        )

    def other_changed_tensors(self) -> dict[str, Tensor]:
        """What training has changed outside the flat weights, such as BatchNorm statistics."""
        others = self._outside_flat_weights()
        self._as_loaded = {
            name: was for name, was in self._as_loaded.items() if name in others and was == checksum(others[name])
        }
        return {name: tensor for name, tensor in others.items() if name not in self._as_loaded}

    @contextlib.contextmanager
    def evaluating_with(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Let the model compute with other weights for a while, with the optimizers in their evaluation mode."""
        present = self._state.tensors()
        self._state.load({name: tensor for name, tensor in tensors.items() if name not in present}, self.device)
        own = {name: tensor.data for name, tensor in present.items() if name in tensors}
        for name in own:
            borrowed, alike = tensors[name], tensors[name].shape == own[name].shape and not own[name].is_sparse
            present[name].data = torch.empty_like(own[name]).copy_(borrowed) if alike else borrowed.to(self.device)
        self._state.restore_views()
        try:
            with self._optimizers.in_mode(training=False):
                yield
        finally:
            for name, data in own.items():
                present[name].data = data
            self._state.restore_views()

    def _backward(self, batches: Sequence[DataSet]) -> StepLoss:
        """Compute the gradient that these batches have as one large batch."""
        sums: list[float] = []
        for index, batch in enumerate(batches):
            with self._lone_row_safe() if batch.num_examples == 1 else contextlib.nullcontext(), self._autocast:
                terms = self.objective.terms(batch)
            if not index:
                sums, counts = [0.0] * len(terms), [0.0] * len(terms)
                each = [[t.count for t in terms]] if len(batches) == 1 else map(self.objective.expected_counts, batches)
                expected = [sum(counts) or 1 for counts in zip(*each, strict=True)]
            for place, term in enumerate(terms):
                if term.count and not math.isfinite(value := term.mean.item()):
                    raise self.objective.explain(value, batch) or TrainingError(
                        f"the loss is non-finite ({value}); lower the learning rate or scale the features"
                    )
                sums[place] += value * term.count if term.count else 0.0
                counts[place] += term.count
            first, *others = (
                term.mean if term.count == whole else term.mean * (term.count / whole)
                for term, whole in zip(terms, expected, strict=True)
            )
            total = sum(others, first)
            graph = None if self._has_stepped else graph_size(total)
            total.backward()
        if len(counts) == 1 and counts[0] and not math.isclose(counts[0], expected[0]):
            # The user's own function ignored or weighed some labels, which showed only as it ran.
            torch._foreach_mul_(self._gradient_values(), expected[0] / counts[0])
        mean = sum(total / count for total, count in zip(sums, counts, strict=True) if count)
        rows, self._has_stepped = sum(batch.num_examples for batch in batches), True
        shape = graph and self._shape(graph[0] * len(batches), graph[1] * len(batches), rows)
        return StepLoss(mean, counts[0] if len(counts) == 1 else any(counts) * rows, shape or None)

    def _shape(self, operations: int, activations: int, rows: int) -> StepShape:
        tied = {view.base for view in self._state.views.values()}
        tables = {
            name: parameter.grad._values().numel()
            for name, parameter in self._trained.items()
            if parameter.grad is not None and parameter.grad.is_sparse and name not in tied
        }
        weights = sum(parameter.numel() for name, parameter in self._trained.items() if name not in tables)
        return StepShape(operations, activations, rows, weights, tables, not self.device.startswith("cuda"))

    def _use(self, strategy: Strategy) -> None:
        view = ModelView(self.local, self.shared, self._parameters, self._state, self._optimizers)
        self.strategy, self.strategy_side, self.merger = (
            strategy,
            strategy.worker_side(view),
            strategy.merger(self.local),
        )

    def _step(self, config: RoundConfig) -> None:
        # Clipping is written out because `clip_grad_norm_` does not take sparse gradients.
        if (limit := self._spec.max_grad_norm) is not None and (gradients := self._gradient_values()):
            norm = torch.stack(torch._foreach_norm(gradients)).norm().item()
            if norm > limit:
                torch._foreach_mul_(gradients, limit / (norm + 1e-6))
        with self.strategy_side.around_step(config):
            self._optimizers.step()
            self._reclaim_weights()
        self.clear_gradients()

    def _reclaim_weights(self) -> None:
        """Code that assigns `parameter.data` moves the weights out of the flat buffer. Move them back."""
        for (name, parameter), address in zip(self._trained.items(), self._addresses, strict=True):
            if parameter.data_ptr() != address:
                parameter.data = self.local.views[name].copy_(parameter.data)

    def _outside_flat_weights(self) -> dict[str, Tensor]:
        """Buffers, frozen parameters, and any parameter that the model has replaced with a new object."""
        return {name: tensor for name, tensor in self._state.tensors().items() if tensor is not self._trained.get(name)}

    def _gradient_values(self) -> list[Tensor]:
        values = []
        for parameter in self._optimizers.parameters():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                values.append(parameter.grad.values())
            elif parameter.grad is not None:
                values.append(parameter.grad)
        return values

    def clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    @contextlib.contextmanager
    def _lone_row_safe(self) -> Iterator[None]:
        """BatchNorm cannot normalise a single value, so for a batch of one row it uses its running statistics."""

        def hook(module: torch.nn.Module, inputs: tuple[Tensor]) -> None:
            module.training = inputs[0].numel() > inputs[0].shape[1]

        with contextlib.ExitStack() as stack:
            for module in self._spec.model.modules():
                if isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.training:
                    stack.enter_context(module.register_forward_pre_hook(hook))
                    stack.callback(module.train)
            yield
