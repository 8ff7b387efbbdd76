"""Set-ups whose optimizer or scheduler is the unusual part. The classes here have names that say nothing."""

import functools

import schedulefree
import torch
from torch import optim
from torch.optim import lr_scheduler

from tests.conformance.harness import Setup
from tests.conformance.models import Bag, pixel_ids


class HandWritten(optim.Optimizer):
    def __init__(self, parameters, lr, **settings):
        super().__init__(parameters, {"lr": lr} | settings)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.update(parameter, self.state[parameter], group)


class Descent(HandWritten):
    def update(self, parameter, state, group):
        parameter -= group["lr"] * parameter.grad


class Signs(HandWritten):
    """Lion, with its decoupled decay under a name of its own."""

    def update(self, parameter, state, group):
        momentum = state.setdefault("momentum", torch.zeros_like(parameter))
        parameter.mul_(1 - group["lr"] * group["shrink"])
        parameter -= group["lr"] * momentum.lerp(parameter.grad, 0.1).sign()
        momentum.lerp_(parameter.grad, 0.01)


class Trusting(HandWritten):
    """LARS, whose decay is normalised together with the gradient."""

    def update(self, parameter, state, group):
        direction = parameter.grad + group["shrink"] * parameter
        parameter -= group["lr"] * parameter.norm() / (direction.norm() + 1e-12) * direction


class Noisy(HandWritten):
    def update(self, parameter, state, group):
        parameter -= group["lr"] * (parameter.grad + 1e-3 * torch.randn_like(parameter))


class Renamed(optim.AdamW):
    pass


class Lookahead(optim.Optimizer):
    """As such wrappers usually are: it shares the inner optimizer's groups and never runs Optimizer's constructor."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            state = self.inner.state[parameter]
            if state["step"] % 3 == 0:
                parameter.copy_(state.setdefault("slow", parameter.clone()).lerp_(parameter, 0.5))


class Joined(optim.Optimizer):
    """What a user writes when a trainer takes only one optimizer. Its `state_dict` knows nothing of the parts."""

    def __init__(self, parts):
        self.parts = parts
        super().__init__([group for part in parts for group in part.param_groups], {})

    def step(self, closure=None):
        for part in self.parts:
            part.step()


def of(kind, *arguments, **settings):
    return lambda model: kind(model.parameters(), *arguments, **settings)


def two_kinds(model):
    others = [parameter for parameter in model.parameters() if parameter is not model[2].weight]
    return [optim.SGD([model[2].weight], 0.05, momentum=0.9), optim.AdamW(others, 1e-3)]


def muon_and_adamw(model):
    others = [parameter for parameter in model.parameters() if parameter is not model[4].weight]
    return [optim.Muon([model[4].weight], 0.01), optim.AdamW(others, 1e-3, fused=True)]


def sparse_and_dense(model):
    return [optim.SparseAdam(model.table.parameters(), 0.01), optim.Adam(model.head.parameters(), 1e-3, fused=True)]


def decay_but_not_biases(model):
    weights, biases = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    return optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0, "lr": 3e-3}], 1e-3, weight_decay=0.3)


def with_clamping_hook(model):
    optimizer = optim.Adam(model.parameters(), 1e-3)
    optimizer.register_step_post_hook(lambda *_: model[0].weight.data.clamp_(-0.1, 0.1))
    return optimizer


def warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 4))


BY_STEP = {"scheduler_interval": "step"}
SPARSE_BAG = functools.partial(Bag, sparse=True)
OPTIMIZERS = {
    "SGD with Nesterov momentum and decay": Setup(optimizer=of(optim.SGD, 0.05, 0.9, weight_decay=1e-3, nesterov=True)),
    "a hand-written SGD": Setup(optimizer=of(Descent, 0.3)),
    "Adam with L2": Setup(optimizer=of(optim.Adam, 1e-3, weight_decay=1e-3)),
    "AdamW under another name": Setup(optimizer=of(Renamed, 1e-3, weight_decay=1.0)),
    "AdamW with two groups": Setup(optimizer=decay_but_not_biases),
    "a hand-written Lion": Setup(optimizer=of(Signs, 3e-4, shrink=1.0), tolerance=1e-3),
    "a hand-written LARS": Setup(optimizer=of(Trusting, 0.02, shrink=0.01), sends_sparse=False),
    "an optimizer that adds noise": Setup(optimizer=of(Noisy, 0.3), is_random=True, sends_sparse=False),
    "RMSprop": Setup(optimizer=of(optim.RMSprop, 3e-4, momentum=0.5), tolerance=2e-3),
    "Adagrad": Setup(optimizer=of(optim.Adagrad, 5e-3), tolerance=2e-3),
    "Adadelta": Setup(optimizer=of(optim.Adadelta, 1.0)),
    "Adamax": Setup(optimizer=of(optim.Adamax, 2e-3)),
    "NAdam": Setup(optimizer=of(optim.NAdam, 1e-3)),
    "RAdam": Setup(optimizer=of(optim.RAdam, 0.01)),
    "ASGD": Setup(optimizer=of(optim.ASGD, 0.3)),
    "Rprop": Setup(optimizer=of(optim.Rprop, 3e-4), tolerance=2e-3, sends_sparse=False),
    "schedule-free AdamW": Setup(optimizer=of(schedulefree.AdamWScheduleFree, 3e-3), sends_sparse=False),
    "Lookahead": Setup(optimizer=lambda model: Lookahead(optim.Adam(model.parameters(), 2e-3)), sends_sparse=False),
    "a step hook": Setup(optimizer=with_clamping_hook),
    "two optimizers with a scheduler each": Setup(
        optimizer=two_kinds, scheduler=lambda both: list(map(warm_up, both)), options=BY_STEP
    ),
    "two optimizers in a wrapper with a scheduler": Setup(
        optimizer=lambda model: Joined(two_kinds(model)), scheduler=warm_up, options=BY_STEP
    ),
    "SparseAdam with Adam": Setup(
        SPARSE_BAG, pixel_ids, optimizer=sparse_and_dense, tolerance=2e-3, sends_sparse=False
    ),
    "Adagrad on sparse and dense gradients": Setup(
        SPARSE_BAG, pixel_ids, optimizer=of(optim.Adagrad, 5e-3), tolerance=2e-3, sends_sparse=False
    ),
    "clipping": Setup(optimizer=of(optim.SGD, 0.2, 0.9), options={"max_grad_norm": 0.2}),
    "a scheduler by epoch": Setup(scheduler=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8)),
}
if hasattr(optim, "Adafactor"):
    OPTIMIZERS["Adafactor"] = Setup(optimizer=of(optim.Adafactor, 0.02, weight_decay=0.01), tolerance=2e-3)
if hasattr(optim, "Muon"):
    OPTIMIZERS["Muon with AdamW"] = Setup(optimizer=muon_and_adamw, tolerance=1e-2)
