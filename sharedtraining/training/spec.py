"""What the user wants trained: checked once on the driver, then pickled whole to every worker."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from sharedtraining.data.rows import Rows
from sharedtraining.encoding.message import MAX_WEIGHTS
from sharedtraining.errors import require_count, require_positive
from sharedtraining.model import pickling, tying
from sharedtraining.model.feed import Feed
from sharedtraining.model.losses import Loss, each_loss, is_torch_loss, setting
from sharedtraining.model.objective import Objective, StepFunction, evaluating
from sharedtraining.model.state import ModelState
from sharedtraining.training.optimizers import Optimizers
from sharedtraining.training.serialization import split
from sharedtraining.training.state import Progress, Snapshot, TrainingState

MAX_PARAMETERS = 2_000_000_000
assert MAX_PARAMETERS < MAX_WEIGHTS


@dataclass(frozen=True)
class TrainingSpec:
    """The arguments of `SparkNetwork` that do not concern Spark. Its objects are the user's own, not copies."""

    model: torch.nn.Module
    loss: Loss | None
    optimizer: Any
    scheduler: Any = None
    scheduler_interval: str = "epoch"
    step_fn: StepFunction | None = None
    max_grad_norm: float | None = None
    accumulation_steps: int = 1
    autocast: bool = False

    def model_state(self) -> ModelState:
        return ModelState(self.model, self.loss)

    def optimizers(self) -> Optimizers:
        return Optimizers(self.optimizer, self.scheduler)

    def clone(self, shares_frozen: bool = False) -> "TrainingSpec":
        """A copy of all its objects, whose optimizers have no state yet. It may share the memory of `frozen` ones."""
        shared = {tensor.data_ptr() for tensor in self.frozen().values()} if shares_frozen else set()
        return pickling.clone(
            self,
            self.model_state(),
            lambda t: t.to("cpu", copy=t.is_sparse or t.data_ptr() not in shared),
            compiled=False,
        )

    def frozen(self) -> dict[str, Tensor]:
        """The parameters that no optimizer holds, and that need no gradient."""
        trained, tensors = self.trained(), self.model_state().tensors().items()
        parameters = {name: t for name, t in tensors if isinstance(t, torch.nn.Parameter) and not t.is_sparse}
        held = set(map(id, self.optimizers().parameters()))
        return {
            name: t
            for name, t in parameters.items()
            if name not in trained and not t.requires_grad and id(t) not in held
        }

    def trained(self) -> dict[str, Tensor]:
        """The tensors that hold the parameters which the optimizers change."""
        state, held = self.model_state(), set(map(id, self.optimizers().parameters()))
        tensors = state.all_tensors()
        owners = {
            state.owner_of(name) for name, t in tensors.items() if id(t) in held and t.requires_grad and t.numel()
        }
        return {name: tensor for name, tensor in tensors.items() if name in owners}

    def state(self, scheduler_steps: int, names: dict[int, str] | None = None) -> TrainingState:
        """The present state, sharing the optimizers' tensors."""
        model = self.model_state()
        names = {id(tensor): name for name, tensor in model.all_tensors().items()} | (names or {})
        return TrainingState(self.optimizers().state_dict(names), scheduler_steps, model.extras())

    def snapshot(self, progress: Progress) -> Snapshot:
        """The objects as they are now. A snapshot always has its optimizers in their training mode."""
        with self.optimizers().in_mode(training=True) as switched:
            tensors = self.model_state().tensors()
            copies = {name: tensor.detach().clone() for name, tensor in self.trained().items()} if switched else {}
            return Snapshot(tensors | copies, self.state(0), progress)

    def restore(self, snapshot: Snapshot) -> None:
        """Overwrite model, optimizers and schedulers with the snapshot's. The optimizers keep their mode."""
        optimizers = self.optimizers()
        was_evaluating = optimizers.set_mode(training=True)
        self.model_state().load(snapshot.tensors, str(next(self.model.parameters(), torch.empty(0)).device))
        self.load_state(snapshot.state)
        optimizers.step_schedulers(
            snapshot.progress.scheduler_steps - snapshot.state.scheduler_steps, snapshot.progress.validation_loss
        )
        optimizers.set_mode(training=not was_evaluating)

    def load_state(self, state: TrainingState) -> None:
        model = self.model_state()
        model.load_extras(state.extras)
        self.optimizers().load_state_dict(state.optimizers, model.all_tensors())

    @property
    def is_lazy(self) -> bool:
        return bool(self._lazy_names())

    def size_lazy_layers(self, feed: Feed, rows: Rows) -> None:
        """Run a first batch through a model that has lazy layers, and then check it."""
        objective = Objective(self.model, self.loss, self.step_fn, feed, str(next(self.model.parameters()).device))
        with evaluating(self.model):
            batch = objective.batch(rows)
            self.step_fn(self.model, batch) if self.step_fn else objective.forward(batch)
        if unused := self._lazy_names():
            raise ValueError(f"{unused[0]} is lazy, and a first batch did not reach it; give that layer its size")
        self.check()

    def check(self) -> None:
        """Raise TypeError or ValueError, with the reason, for whatever cannot be trained."""
        if not isinstance(self.model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {self.model!r:.80}")
        self.optimizers().check(self.scheduler_interval)
        if self.loss is None and self.step_fn is None:
            raise ValueError("pass a loss, or a step_fn(model, batch) that returns one")
        for loss in each_loss(self.loss):
            if isinstance(loss, type) or not callable(loss):
                raise TypeError(f"loss must be a function or an instance such as torch.nn.MSELoss(), not {loss!r:.80}")
            if is_torch_loss(loss) and setting(loss, "reduction") == "none" and self.step_fn is None:
                raise ValueError("the loss must give one number for a batch, but its reduction is 'none'")
        require_count("accumulation_steps", self.accumulation_steps)
        if self.max_grad_norm is not None:
            require_positive("max_grad_norm", self.max_grad_norm)
        known = set(map(id, self.model_state().all_tensors().values()))
        if not known.issuperset(map(id, self.optimizers().parameters())):
            raise ValueError("the optimizer holds parameters that are not the model's; build it on model.parameters()")
        if not self._lazy_names():
            self._check_parameters()
            self._check_ties()
            self._check_state()

    def _lazy_names(self) -> list[str]:
        return [name for name, tensor in self.model_state().all_tensors().items() if is_lazy(tensor)]

    def _check_parameters(self) -> None:
        if not (trained := self.trained()):
            raise ValueError("nothing to train: none of the optimizer's parameters requires a gradient")
        if (total := sum(tensor.numel() for tensor in self.model_state().tensors().values())) > MAX_PARAMETERS:
            raise ValueError(f"the model has {total:,} parameters; at most {MAX_PARAMETERS:,} are supported")
        for name, tensor in trained.items():
            if tensor.is_meta or tensor.layout != torch.strided:
                raise ValueError(f"{name} must be an ordinary dense tensor that holds values")
            if tensor.dtype not in (torch.float32, torch.float64):
                raise ValueError(
                    f"{name} is {tensor.dtype}, but trained parameters must be float32 or float64. "
                    "For half precision, keep float32 weights and pass autocast=True"
                )
            if not tensor.detach().sum().isfinite():
                raise ValueError(f"{name} holds NaN or infinity before training starts")

    def _check_ties(self) -> None:
        state, trained = self.model_state(), self.trained()
        known = set(map(id, state.all_tensors().values()))
        attributes = {
            f"the attribute {prefix}.{key}".replace(" .", " "): value
            for prefix, module in state.modules().items()
            for key, value in vars(module).items()
            # A hook such as the old spectral norm's makes its attribute anew before each forward pass.
            if isinstance(value, Tensor) and id(value) not in known and not module._forward_pre_hooks
        }
        for first, second in tying.find_partial_ties(state.all_tensors()):
            raise ValueError(
                f"{first} and {second} share a part of their memory. Keep one parameter, and slice it in forward"
            )
        for name, view in tying.find_views(trained | attributes).items():
            if view.base in trained:
                raise ValueError(
                    f"{name} is a view of {view.base}, and would stop following it. Take the view in forward"
                )

    def _check_state(self) -> None:
        state = self.state(0)
        for what, value in (("optimizer or scheduler", state.optimizers), ("model", state.extras.state_dicts)):
            try:
                split(value)
            except TypeError as error:
                raise ValueError(f"the state_dict of the {what} cannot travel: {error}") from None
