"""Steps and exchanges against plain PyTorch, with the real coordinator and workers on threads."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from sharedtraining import (
    AdaptiveThreshold,
    DataSet,
    FixedThreshold,
    Listener,
    ResidualClipping,
    TargetSparsityThreshold,
    TransportConfig,
)
from sharedtraining.data.order import EpochOrder
from sharedtraining.testing.inprocess import train
from sharedtraining.training.checkpoints.resume import Checkpoints
from sharedtraining.training.config import FitConfig
from sharedtraining.training.strategies.averaging import ParameterAveraging
from sharedtraining.training.strategies.gradient_exchange import GradientExchange
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing
from sharedtraining.training.worker.worker import work
from tests.support import ROUNDED, UPDATES, Counter, accuracy, digits, mlp, spec, weights, wide_mlp, with_ids

X, Y = digits()[0]
DIGITS = DataSet(X, Y)


def plain_training(plain, workers, batch_size, epochs):
    """One process, on the joined batches of that many workers."""
    shares = [np.arange(worker, len(X), workers) for worker in range(workers)]
    steps = -(-len(shares[0]) // batch_size)
    for epoch in range(epochs):
        for step in range(steps):
            parts = [ids[EpochOrder(ids, 0, epoch).step(step, steps, batch_size)[0][0]] for ids in shares]
            index = np.concatenate(parts)
            plain.optimizer.zero_grad()
            plain.loss(plain.model(torch.from_numpy(X[index])), torch.from_numpy(Y[index])).backward()
            if plain.max_grad_norm:
                nn.utils.clip_grad_norm_(plain.model.parameters(), plain.max_grad_norm)
            plain.optimizer.step()
            if plain.scheduler and plain.scheduler_interval == "step":
                plain.scheduler.step()
        if plain.scheduler and plain.scheduler_interval == "epoch":
            plain.scheduler.step()


SCHEDULES = {
    "warm-up": ("step", lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, step / 20))),
    "one cycle": ("step", lambda o: lr_scheduler.OneCycleLR(o, 0.02, total_steps=3 * 14)),
    "milestones": ("epoch", lambda o: lr_scheduler.MultiStepLR(o, [1, 3])),
    "cyclic": ("step", lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.01, 5)),
    "sequence": (
        "step",
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 50)], [5]),
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_worker_equals_plain_pytorch_with_its_scheduler_and_clipping(schedule):
    def build():
        model = mlp(0, nn.BatchNorm1d(96))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        interval, make = SCHEDULES[schedule]
        return spec(model, optimizer, scheduler=make(optimizer), scheduler_interval=interval, max_grad_norm=1e3)

    ours, plain = build(), build()
    train(ours, DIGITS, 1, FitConfig(100, epochs=3))
    plain_training(plain, 1, 100, 3)
    assert torch.equal(weights(ours.model), weights(plain.model))
    torch.testing.assert_close(ours.optimizer.state_dict()["state"], plain.optimizer.state_dict()["state"])
    assert ours.optimizer.param_groups[0]["lr"] == plain.optimizer.param_groups[0]["lr"]
    assert ours.scheduler.last_epoch == plain.scheduler.last_epoch


def test_long_rounds_take_exactly_the_steps_that_are_asked_for(tmp_path):
    ours, plain, strategy = spec(), spec(), ThresholdSharing(steps_per_round=4)
    for most in (1, 17, 28):
        settings = FitConfig(100, epochs=2, max_steps=most, checkpoints=Checkpoints(tmp_path, 5, ours))
        train(ours, DIGITS, 1, settings, strategy=strategy)
        assert ours.optimizer.state[ours.model[0].weight]["step"] == most
    plain_training(plain, 1, 100, 2)
    assert torch.equal(weights(ours.model), weights(plain.model))


def wide_spec():
    model = wide_mlp()
    return spec(model, torch.optim.Adam(model.parameters(), 1e-3, fused=True))


def sgd_spec(**options):
    model = mlp()
    return spec(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), **options)


def test_accumulated_and_clipped_batches_equal_one_large_clipped_batch():
    ours, plain = sgd_spec(accumulation_steps=4, max_grad_norm=0.1), sgd_spec(max_grad_norm=0.1)
    stats = train(ours, DIGITS, 1, FitConfig(25))
    plain_training(plain, 1, 100, 1)
    assert stats.rounds == 14
    torch.testing.assert_close(weights(ours.model), weights(plain.model), atol=1e-5, rtol=0)


def test_without_compression_sgd_equals_dense_data_parallel_training():
    ours, plain = sgd_spec(), sgd_spec()
    train(ours, DIGITS, 4, FitConfig(25, epochs=2), strategy=GradientExchange())
    plain_training(plain, 4, 25, 2)
    torch.testing.assert_close(weights(ours.model), weights(plain.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "strategy",
    [
        ThresholdSharing(),
        UPDATES,
        ThresholdSharing(AdaptiveThreshold()),
        ThresholdSharing(FixedThreshold(0.003)),
        ThresholdSharing(TargetSparsityThreshold(), ResidualClipping()),
        ThresholdSharing(TargetSparsityThreshold(), steps_per_round=3),
        GradientExchange(),
        ROUNDED,
        ParameterAveraging(),
        ParameterAveraging(optimizer_state=False),
    ],
    ids=repr,
)
def test_every_setting_is_as_accurate_as_dense_training(strategy):
    ours, plain = wide_spec(), wide_spec()
    stats = train(ours, DIGITS, 4, FitConfig(16, epochs=8), strategy=strategy)
    plain_training(plain, 4, 16, 8)
    assert accuracy(ours.model) > accuracy(plain.model) - 0.02
    assert stats.examples_per_worker == [350 * 8] * 4
    assert stats.epoch_losses[-1] < stats.epoch_losses[0] / 5


def test_a_group_with_a_tiny_rate_is_shared_while_training():
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 1e-6}, {"params": model[2].parameters(), "lr": 1e-2}]
    moved = []

    class Watch(Listener):
        def on_epoch(self, run):
            moved.append((run.snapshot.__self__.model.shared.views["0.weight"] != model[0].weight).sum())

    train(spec(model, torch.optim.Adam(groups)), DIGITS, 2, FitConfig(32, epochs=2, listeners=[Watch()]))
    assert moved[0] > 3000


@pytest.mark.parametrize(("examples", "workers"), [(1400, 3), (65, 2), (2, 4), (1, 2)])
def test_every_example_is_used_once_an_epoch_in_a_new_order(tmp_path, examples, workers):
    model = Counter(tmp_path)
    model.inner = mlp(0, nn.BatchNorm1d(96))
    stats = train(spec(model), DataSet(with_ids(X[:examples]), Y[:examples]), workers, FitConfig(32, epochs=2))
    assert model.counts().tolist() == [2] * examples
    assert stats.examples == 2 * examples
    for own in model.batches():
        assert max(map(len, own)) <= 32
        assert examples < 10 or own[0] != own[len(own) // 2]


def test_the_same_seed_gives_identical_weights_with_or_without_validation():
    def run(seed, validation=None):
        ours = spec(mlp(0, nn.BatchNorm1d(96)))
        train(ours, DIGITS, 3, FitConfig(32, seed, epochs=2), validation=validation)
        return weights(ours.model)

    assert torch.equal(run(0), run(0, DataSet(*digits()[1])))
    assert not torch.equal(run(0), run(1))


def test_max_steps_ends_within_an_epoch():
    stats = train(spec(), DIGITS, 2, FitConfig(50, epochs=5, max_steps=17))
    assert (stats.rounds, stats.examples, len(stats.epoch_losses)) == (17, 1700, 2)


@pytest.mark.parametrize("workers", [4, 10])
def test_averaging_with_momentum_equals_dense_training_over_a_mesh(workers):
    ours, plain = sgd_spec(), sgd_spec()
    train(ours, DIGITS, workers, FitConfig(32), strategy=ParameterAveraging(1))
    plain_training(plain, workers, 32, 1)
    torch.testing.assert_close(weights(ours.model), weights(plain.model), atol=1e-5, rtol=0)
    torch.testing.assert_close(ours.optimizer.state_dict()["state"], plain.optimizer.state_dict()["state"])


@pytest.mark.parametrize("strategy", [UPDATES, ROUNDED, GradientExchange(), ParameterAveraging()], ids=repr)
def test_workers_on_the_device_primitives_agree_with_a_coordinator_on_the_host(strategy):
    """Any device name but "cpu" itself takes the path that GPUs take."""
    ours, on_device = spec(mlp(0, nn.BatchNorm1d(96))), functools.partial(work, device="cpu:0")
    train(ours, DIGITS, 4, FitConfig(40, epochs=7), strategy=strategy, task=on_device, validation=DIGITS)
    assert accuracy(ours.model) > 0.93


@pytest.mark.parametrize(("outputs", "share"), [(1, 0.8), (100, 0.6), (100, 0.8)])
def test_sgd_converges_at_rates_that_one_workers_batch_would_not_bear(outputs, share):
    random = np.random.default_rng(0)
    mixing = random.standard_normal((200, 200)) / np.arange(1, 201)[:, None] ** 0.7 / 4
    x = np.float32(random.standard_normal((36_000, 200)) @ mixing + 0.2)
    y = np.float32(x @ random.standard_normal((200, outputs)) / 4 + 0.1 * random.standard_normal((len(x), outputs)))
    with_bias = np.pad(x, [(0, 0), (0, 1)], constant_values=1)
    curvature = np.linalg.eigvalsh(2 * with_bias.T @ with_bias / len(x))[-1] / outputs
    torch.manual_seed(0)
    model = nn.Linear(200, outputs)
    optimizer = torch.optim.SGD(model.parameters(), float(share * 3.8 / curvature), 0.9)  # Exact gradients bear 100%.
    decay = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 - step / 125))
    made = spec(model, optimizer, nn.MSELoss(), scheduler=decay, scheduler_interval="step")
    train(made, DataSet(x[:32_000], y[:32_000]), 16, FitConfig(16, epochs=2), transport=TransportConfig("star"))
    held_out = nn.functional.mse_loss(model(torch.from_numpy(x[32_000:])), torch.from_numpy(y[32_000:]))
    assert held_out < 0.05  # It starts at about 2, and the noise alone is 0.01.
