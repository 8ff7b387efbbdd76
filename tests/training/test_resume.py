"""A checkpoint belongs to one run, and a resume takes the user's present settings."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

from sharedtraining import DataSet, EarlyStopping, Listener, TrainingError
from sharedtraining.testing.inprocess import train
from sharedtraining.training.checkpoints.directory import CheckpointDirectory
from sharedtraining.training.checkpoints.resume import Checkpoints, warm_start
from sharedtraining.training.config import FitConfig
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.strategies.averaging import ParameterAveraging
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing
from tests import faults
from tests.support import accuracy, digits, mlp, spec, weights

X, Y = digits()[0]
DIGITS, MISLABELLED = DataSet(X, Y), DataSet(X, (Y + 1) % 10)


def fit(directory, made, epochs=1, data=DIGITS, *, workers=2, seed=0, listeners=(), every=None, **options):
    passed = {name: options.pop(name, None) for name in ("validation", "strategy")}
    checkpoints, validates = Checkpoints(directory, every, made, **options), passed["validation"] is not None
    config = FitConfig(50, seed, epochs=epochs, listeners=listeners, validates=validates, checkpoints=checkpoints)
    return train(made, data, workers, config, **passed)


class StopAt(Listener):
    def __init__(self, step, error=None):
        self.step, self.error = step, error

    def on_round(self, run):
        if run.step >= self.step and self.error:
            raise self.error
        if run.step >= self.step:
            run.stop()


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(
    ("loss", "change", "message"),
    [
        (None, {"data": DataSet(X[1:], Y[1:])}, "data differs from these 1,399 examples.*allow_changed_data"),
        (None, {"data": DataSet(X, np.roll(Y, 1))}, "data differs"),
        (None, {"seed": 7}, "its seed: 0; this run's: 7"),
        (None, {"tags": {"classes": ["b", "a"]}}, r"its classes: \['a', 'b'\]; this run's: \['b', 'a'\]"),
        (nn.MultiMarginLoss(), {}, "its loss: CrossEntropyLoss.*MultiMarginLoss"),
        (nn.CrossEntropyLoss(label_smoothing=0.1), {}, "label_smoothing=0.0.*label_smoothing=0.1"),
        (nn.CrossEntropyLoss(torch.rand(10)), {}, "its loss.*weight="),
    ],
    ids=range(7),
)
def test_another_run_is_refused_with_the_ways_on(tmp_path, epochs, loss, change, message):
    tags = {"tags": {"classes": ["a", "b"]}}
    fit(tmp_path, spec(), **tags)
    with pytest.raises(TrainingError, match=message) as refusal:
        fit(tmp_path, made := spec(loss=loss), epochs, **tags | change)
    assert all(way in str(refusal.value) for way in ("another checkpoint_dir", "load_checkpoint"))
    assert torch.equal(weights(made.model), weights(mlp()))


def test_the_order_and_the_workers_do_not_make_other_data(tmp_path):
    fit(tmp_path, spec())
    assert fit(tmp_path, spec(), 2, DataSet(X[::-1].copy(), Y[::-1].copy()), workers=3).examples == 1400


def test_changed_data_may_be_allowed_but_never_goes_untrained(tmp_path):
    options = {"listeners": [EarlyStopping(1)], "allow_changed_data": True}
    fit(tmp_path, spec(), 2, validation=DIGITS, **options)
    with pytest.raises(TrainingError, match="no steps left"):
        fit(tmp_path, spec(), 2, MISLABELLED, validation=MISLABELLED, **options)
    fit(tmp_path, made := spec(), 6, MISLABELLED, validation=MISLABELLED, **options)
    assert (made.model(torch.from_numpy(X)).argmax(1).numpy() == MISLABELLED.labels).mean() > 0.9


def test_rows_that_got_other_ids_are_not_skipped(tmp_path, caplog):
    made = functools.partial(spec, step_fn=faults.Script(tmp_path))
    fit(tmp_path, made(), data=DataSet(faults.X, Y), listeners=[StopAt(7)])
    stats = fit(tmp_path, made(), data=DataSet(faults.X[::-1].copy(), Y[::-1].copy()))
    assert "Epoch 1 starts again" in caplog.text
    assert stats.epoch_losses == pytest.approx([faults.tag(torch.arange(1400)).mean().item()], abs=1e-10)


SCHEDULES = {
    "none": lambda optimizer, epochs: None,
    "cosine": lambda optimizer, epochs: lr_scheduler.CosineAnnealingLR(optimizer, epochs + 1),
    "one cycle": lambda o, epochs: lr_scheduler.OneCycleLR(o, o.defaults["lr"], 9 * epochs),
    "chained": lambda o, epochs: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o, total_iters=epochs)]),
    "plateau": lambda o, epochs: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=1e9, threshold_mode="abs"),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_new_rate_and_length_take_effect_and_the_optimizers_state_stays(tmp_path, schedule):
    def build(rate, epochs):
        optimizer = torch.optim.Adam((model := mlp()).parameters(), rate, weight_decay=rate / 100)
        return spec(model, optimizer, scheduler=SCHEDULES[schedule](optimizer, epochs))

    fit(tmp_path / "a", build(0.02, 3), 3, validation=DIGITS)
    fit(tmp_path / "a", resumed := build(0.003, 5), 4, validation=DIGITS)
    fit(tmp_path / "b", whole := build(0.003, 5), 4, validation=DIGITS)
    assert resumed.optimizer.state_dict()["param_groups"] == whole.optimizer.state_dict()["param_groups"]
    assert resumed.optimizer.state[resumed.model[0].weight]["step"] == 4 * 14


def test_a_rate_that_a_listener_set_outlives_a_resume(tmp_path):
    class Halve(Listener):
        def on_epoch(self, run):
            made.optimizer.param_groups[0]["lr"] /= 2

    for epochs in (1, 2, 3):
        fit(tmp_path, made := spec(), epochs, listeners=[Halve()])
    assert made.optimizer.param_groups[0]["lr"] == 0.01 / 8


def test_training_on_without_early_stopping_drops_its_best_epoch(tmp_path):
    assert len(fit(tmp_path, spec(), 9, validation=MISLABELLED, listeners=[EarlyStopping(1)]).epoch_losses) == 2
    assert fit(tmp_path, made := spec(), 9, validation=MISLABELLED).examples == 7 * 1400
    assert made.optimizer.state[made.model[0].weight]["step"] == 9 * 14


def test_a_stop_for_a_time_budget_is_not_the_end(tmp_path):
    first = fit(tmp_path, spec(), 3, listeners=[StopAt(20)])
    assert 0 < first.examples < 3 * 1400
    assert first.examples + fit(tmp_path, spec(), 3).examples == 3 * 1400


def test_two_fits_in_one_directory_are_refused(tmp_path, monkeypatch):
    class Second(Listener):
        def on_start(self, run):
            fit(tmp_path, spec())

    with pytest.raises(TrainingError, match="another fit is writing"):
        fit(tmp_path, spec(), listeners=[Second()])
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # As in a store without locks.
    with pytest.raises(TrainingError, match="another fit is writing"):
        fit(tmp_path, spec(), listeners=[Second()])
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001.safetensors"]


def test_a_resume_draws_the_same_dropout(tmp_path):
    resumed, whole = (functools.partial(fit, tmp_path / name, epochs=2, workers=1, every=10) for name in "ab")
    with pytest.raises(KeyboardInterrupt):
        resumed(spec(mlp(0, nn.Dropout())), listeners=[StopAt(37, KeyboardInterrupt)])
    resumed(first := spec(mlp(0, nn.Dropout())))
    whole(second := spec(mlp(0, nn.Dropout())))
    assert torch.equal(weights(first.model), weights(second.model))


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("strategy", [ThresholdSharing(steps_per_round=3), ParameterAveraging(5)], ids=range(2))
def test_checkpoint_every_changes_no_long_rounds(tmp_path, strategy, every):
    fit(tmp_path / "a", plain := spec(), 2, strategy=strategy)
    fit(tmp_path / "b", saving := spec(), 2, strategy=strategy, every=every)
    assert torch.equal(weights(saving.model), weights(plain.model))


def test_a_checkpoint_within_an_epoch_counts_each_example_once(tmp_path):
    script, options = faults.Script(tmp_path), {"strategy": ThresholdSharing(steps_per_round=3), "every": 5}
    options |= {"epochs": 6, "data": DataSet(faults.X, Y)}
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, spec(step_fn=script), listeners=[StopAt(7, KeyboardInterrupt)], **options)
    stats = fit(tmp_path, made := spec(step_fn=script), **options)
    script.check(made.model, stats, 6, examples=6 * 1400 - 500)
    assert made.optimizer.state[made.model[0].weight]["step"] == 6 * 14


def test_other_tools_read_the_weights_and_frozen_ones_are_left_out(tmp_path):
    def adapter(seed):
        model = mlp(seed)
        model[0].requires_grad_(False)
        return spec(model)

    fit(tmp_path, made := adapter(0))
    stored = safetensors.torch.load_file(tmp_path / "checkpoint-000001.safetensors")
    assert torch.equal(stored["2.weight"], made.model[2].weight)
    assert all(tensor.shape != (96, 64) for tensor in stored.values())
    assert fit(tmp_path, adapter(0), 2).examples == 1400
    with pytest.raises(TrainingError, match=r"frozen parameter 0\.weight differs"):
        fit(tmp_path, adapter(1), 3)


def test_only_our_own_files_are_pruned(tmp_path):
    fit(tmp_path, spec())
    theirs = [tmp_path / f"checkpoint-{number}.safetensors" for number in ("5", "000000")]
    theirs.append(tmp_path / ".my-checkpoint-notes.partial")
    for path in theirs:
        safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    fit(tmp_path, spec(), 6)
    assert all(path.exists() for path in theirs)
    assert len(list(tmp_path.iterdir())) == len(theirs) + 3


def test_a_listing_that_fails_is_not_taken_for_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("sharedtraining.data.files.names_in", lambda _: [])
    with pytest.raises(TrainingError, match="cannot list"):
        CheckpointDirectory(tmp_path).newest(may_write=True)


def test_a_warm_start_takes_weights_and_state_but_not_the_settings(tmp_path):
    first = spec(loss=nn.CrossEntropyLoss(torch.ones(10)))
    fit(tmp_path / "a", replace(first, scheduler=lr_scheduler.StepLR(first.optimizer, 1, 0.9)), 4)
    model, loss = mlp(1), nn.CrossEntropyLoss(torch.full((10,), 2.0))
    warm_start(tmp_path / "a", second := spec(model, torch.optim.Adam(model.parameters(), 1e-4), loss))
    assert torch.equal(weights(model), weights(first.model))
    assert second.optimizer.state[model[0].weight]["step"] == 4 * 14
    assert (second.optimizer.param_groups[0]["lr"], loss.weight[0]) == (1e-4, 2)
    assert "initial_lr" not in second.optimizer.param_groups[0]
    assert fit(tmp_path / "b", second, data=DataSet(X[:500], Y[:500])).examples == 500
    with pytest.raises(TrainingError, match="has no optimizer"):
        warm_start(tmp_path / "a", spec(model, torch.optim.SGD(model.parameters())))
    warm_start(tmp_path / "a", TrainingSpec(alone := mlp(2), None, None))
    assert accuracy(alone) > 0.9
    with pytest.raises(TrainingError, match="no checkpoint in"):
        warm_start(tmp_path / "missing", spec())
