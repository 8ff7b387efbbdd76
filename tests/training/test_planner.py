"""What the planner and the divergence guard decide: from made-up rounds, and in real fits."""

import numpy as np
import pytest
import torch
from torch import nn

from sharedtraining import AdaptiveThreshold, DataSet
from sharedtraining.testing.inprocess import train
from sharedtraining.training.checkpoints.resume import Checkpoints
from sharedtraining.training.config import FitConfig
from sharedtraining.training.coordinator.global_model import GlobalModel
from sharedtraining.training.strategies.costs import StepShape
from sharedtraining.training.strategies.planner import Planner, RoundReport
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing
from tests.support import ROUNDED, UPDATES, digits, mlp, spec, weights

X, Y = digits()[0]
SHAPE = StepShape(100, 1_000_000, 64, 1_000_000, {}, True)


def planned(workers, ratio, rounds=8, steps_per_epoch=1000, **settings):
    planner = Planner(ThresholdSharing(**settings), workers, {}, adaptive=True)
    planner.examine(spec())
    planner.see(SHAPE)
    for _ in range(rounds):
        planner.observe(RoundReport(0.01, 0.01 * ratio, [1.0, 2.0], False), steps_per_epoch)
    return planner


@pytest.mark.parametrize(
    ("workers", "ratio", "gradients"), [(2, 0.2, True), (2, 1, False), (8, 1, True), (8, 9, False)]
)
def test_more_workers_bear_a_dearer_exchange_of_gradients(workers, ratio, gradients):
    assert planned(workers, ratio).choice.exchanges_gradients == gradients


def test_a_dearer_round_has_more_steps_but_an_epoch_keeps_eight_rounds():
    assert 1 < planned(8, 4).steps < planned(8, 12).steps < planned(8, 500).steps == 32
    assert planned(8, 500, steps_per_epoch=40).steps == 5


@pytest.mark.parametrize("settings", [{"steps_per_round": 3}, {"algorithm": AdaptiveThreshold()}])
def test_a_setting_of_updates_asks_for_them_after_the_first_steps(settings):
    assert planned(8, 0.01, rounds=7, **settings).choice.exchanges_gradients
    assert not planned(8, 0.01, **settings).choice.exchanges_gradients


def test_a_passing_disturbance_does_not_overturn_a_long_standing_choice():
    planner = planned(8, 0.1, rounds=200)
    for ratio in ([50] * 7 + [0.1] * 30) * 9:
        planner.observe(RoundReport(0.01, 0.01 * ratio, [1.0], False), 1000)
    assert planner.choice.exchanges_gradients


def test_a_link_that_slows_down_and_recovers_is_followed_within_a_few_rounds():
    planner, seen = planned(8, 0.1, rounds=2000), []
    for ratio, rounds in ((20, 8), (5, 500), (0.5, 8), (0.1, 500)):
        for _ in range(rounds):
            planner.observe(RoundReport(0.01, 0.01 * ratio, [1.0], False), 1000)
        seen.append(planner.choice.exchanges_gradients)
    assert seen == [False, False, True, True]


def strategies(stats):
    return [plan.strategy for plan in stats.plans]


def test_without_the_clock_the_model_and_the_batch_decide():
    def fit(model, batch_size):
        return train(spec(model), DataSet(X, Y), 4, FitConfig(batch_size, epochs=3, max_steps=12))

    layers = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    assert strategies(fit(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10)), 80)) == ["rounded gradients"]
    cheap = fit(mlp(), 4).plans
    assert [(plan.step, plan.strategy) for plan in cheap] == [(0, "rounded gradients"), (8, "threshold updates")]
    assert cheap[1].steps_per_round > 1


def test_a_feature_a_thousand_times_smaller_than_its_neighbours_is_learnt_from_rounded_gradients():
    x = np.random.default_rng(0).standard_normal((2000, 8), np.float32) * np.float32([1e-3] + [1] * 7)
    model = nn.Linear(8, 1, bias=False)
    nn.init.zeros_(model.weight)
    made = spec(
        model, torch.optim.Adam(model.parameters(), 0.01), step_fn=lambda m, b: -(m.weight * b.features.abs()).mean()
    )
    train(made, DataSet(x), 2, FitConfig(20), strategy=ROUNDED)
    assert model.weight[0].tolist() == pytest.approx([0.5] * 8, rel=0.1)


def offset_by(constant):
    return lambda scores, labels: nn.functional.cross_entropy(scores, labels).double() + constant


def heavy_tail():
    target = np.exp(X[:, 36] + np.random.default_rng(0).normal(0, 1.5, len(X)), dtype=np.float32)
    return spec(nn.Linear(64, 1), loss=nn.MSELoss()), DataSet(X, target[:, None])


@pytest.mark.parametrize(
    "healthy", [heavy_tail, *(lambda own=own: (spec(loss=offset_by(own)), DataSet(X, Y)) for own in (-2.0, 1e3))]
)
def test_the_guard_leaves_a_healthy_run_alone(healthy, caplog):
    stats = train(*healthy(), 2, FitConfig(16, epochs=4), strategy=UPDATES)
    assert strategies(stats) == ["rounded gradients", "threshold updates"]
    assert not caplog.messages


class Curriculum:
    """From the 30th step on, the loss is higher than it ever was."""

    steps = 0

    def __call__(self, model, batch):
        self.steps += 1
        return nn.functional.cross_entropy(model(batch.features), batch.labels) + 9 * (self.steps > 30)


def test_the_guard_warns_acts_once_and_lets_updates_return(caplog):
    stats = train(spec(step_fn=Curriculum()), DataSet(X, Y), 2, FitConfig(16, epochs=4), strategy=UPDATES)
    assert [plan.step for plan in stats.plans] == [0, 8, 34, 34 + 64]
    assert strategies(stats) == ["rounded gradients", "threshold updates", "exact gradients", "threshold updates"]
    assert ["exchange whole gradients for 64 steps" in message for message in caplog.messages] == [True]
    assert stats.examples == 4 * len(X)


def test_a_spell_of_gradients_goes_on_after_a_resume(tmp_path):
    for epochs in (1, 3):
        made = spec(step_fn=Curriculum() if epochs == 1 else None)
        settings = FitConfig(16, epochs=epochs, checkpoints=Checkpoints(tmp_path, None, spec()))
        stats = train(made, DataSet(X, Y), 2, settings, strategy=UPDATES)
    assert [plan.step for plan in stats.plans] == [44, 34 + 64]


def test_updates_start_from_equal_weights_though_the_drivers_optimizer_rounds_otherwise(monkeypatch):
    """The workers' shared weights are checked against the driver's at the end of each fit."""
    commit = GlobalModel.commit

    def nudging(model, *arguments):
        commit(model, *arguments)
        model.shared.buffers[0][0] += 1e-3 * (model.strategy.name == "rounded gradients")

    train(plain := spec(), DataSet(X, Y), 2, FitConfig(50), strategy=UPDATES)
    monkeypatch.setattr(GlobalModel, "commit", nudging)
    train(nudged := spec(), DataSet(X, Y), 2, FitConfig(50), strategy=UPDATES)
    assert torch.equal(weights(nudged.model), weights(plain.model))
