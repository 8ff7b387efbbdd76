"""Every set-up against plain PyTorch: on one worker, on several without compression, and under the default."""

import dataclasses

import numpy as np
import pytest
import torch

from sharedtraining import Listener
from sharedtraining.training.strategies.gradient_exchange import GradientExchange
from tests.conformance import harness
from tests.conformance.harness import NARROW, WIDE, listed
from tests.conformance.losses import LOSSES
from tests.conformance.models import MODELS
from tests.conformance.optimizers import OPTIMIZERS
from tests.support import UPDATES

SETUPS = MODELS | LOSSES | OPTIMIZERS
REPEATABLE = {name: setup for name, setup in SETUPS.items() if not setup.is_random}


class Losses(Listener):
    def __init__(self):
        self.values = []

    def on_round(self, run):
        self.values.append(run.loss)


def optimizer_state(made):
    optimizers = [inner for outer in listed(made.optimizer) for inner in getattr(outer, "parts", [outer])]
    states = [getattr(optimizer, "inner", optimizer).state_dict() for optimizer in optimizers]
    return [(state["state"], [group["lr"] for group in state["param_groups"]]) for state in states]


def assert_same_training(setup, workers, **options):
    size = (NARROW, workers, 64 * workers, 16 // setup.options.get("accumulation_steps", 1), 2)
    losses = Losses()
    (ours, _), (plain, plain_losses) = harness.ours(setup, *size, [losses], **options), harness.plain(setup, *size)
    close = {"atol": setup.tolerance if workers > 1 else 1e-5, "rtol": 1e-3}
    got, expected = ours.model.state_dict(), plain.model.state_dict()
    assert list(got) == list(expected)
    averaged = [name for name in got if workers > 1 and "running_" in name]  # DDP keeps the first worker's.
    torch.testing.assert_close(
        *({k: v for k, v in own.items() if k not in averaged} for own in (got, expected)), **close
    )
    torch.testing.assert_close(optimizer_state(ours), optimizer_state(plain), **close)
    assert [p.requires_grad for p in ours.model.parameters()] == [p.requires_grad for p in plain.model.parameters()]
    assert losses.values == pytest.approx(plain_losses, rel=1e-3)


def test_there_are_at_least_fifty_set_ups():
    assert len(REPEATABLE) >= 50


@pytest.mark.parametrize("name", [name for name in SETUPS if name != "an optimizer that adds noise"])
def test_one_worker_is_plain_pytorch(name):
    assert_same_training(SETUPS[name], 1)


@pytest.mark.parametrize("name", REPEATABLE)
def test_without_compression_three_workers_train_on_the_joined_batch(name):
    assert_same_training(SETUPS[name], 3, strategy=GradientExchange())


@pytest.mark.parametrize("name", SETUPS)
def test_rounded_gradients_and_then_updates_learn_nearly_as_much_as_dense_training(name):
    setup, examples = SETUPS[name], 1024
    size = (WIDE, 2, examples, 32 // setup.options.get("accumulation_steps", 1), 2)
    (ours, stats), (dense, _), (untrained, _) = (
        harness.ours(setup, *size, strategy=UPDATES),
        harness.plain(setup, *size),
        harness.plain(setup, *size[:-1], 0),
    )
    got, expected, start = (harness.unseen_loss(setup, made, examples) for made in (ours, dense, untrained))
    assert expected < 0.9 * start
    assert start - got > 0.85 * (start - expected)
    if setup.sends_sparse:
        assert np.mean([span.density / span.messages for span in stats.history.spans[8:]]) < 0.025


@pytest.mark.parametrize("seed", range(24))
def test_combinations_of_a_model_a_loss_and_an_optimizer(seed):
    random = np.random.default_rng(seed)
    usual = harness.Setup()

    def choose(setups, *parts):
        """One that differs from the usual set-up in these parts alone."""
        others = [
            own.name for own in dataclasses.fields(usual) if own.name not in (*parts, "tolerance", "sends_sparse")
        ]
        fitting = [s for s in setups.values() if all(getattr(s, name) == getattr(usual, name) for name in others)]
        chosen = fitting[random.integers(len(fitting))]
        return {part: getattr(chosen, part) for part in parts}

    whole_model = {
        name: s for name, s in OPTIMIZERS.items() if s.optimizer.__name__ == "<lambda>" and "two" not in name
    }
    # One leaves a parameter without a gradient, and a spectral norm changes with each batch that is accumulated.
    steady = {name: s for name, s in MODELS.items() if "replaced" not in name and "spectral" not in name}
    parts = choose(steady, "model") | choose(LOSSES, "data", "loss", "plain") | choose(whole_model, "optimizer")
    options = {"accumulation_steps": int(random.choice([1, 2])), "max_grad_norm": random.choice([None, 0.5])}
    setup = harness.Setup(**parts, options=options, tolerance=2e-3)
    workers = int(random.integers(1, 4))
    assert_same_training(setup, workers, **({"strategy": GradientExchange()} if random.random() < workers / 2 else {}))
