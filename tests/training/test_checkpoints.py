import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn

from sharedtraining import DataSet, EarlyStopping, Listener, TrainingError
from sharedtraining.testing.inprocess import train
from sharedtraining.training.checkpoints.resume import Checkpoints
from sharedtraining.training.config import FitConfig
from tests.faults import Script, X, Y
from tests.support import STORED, accuracy, digits, mlp, spec, weights

DIGITS = DataSet(*digits()[0])


class Crash(Listener):
    def __init__(self, step):
        self.step = step

    def on_round(self, run):
        if run.step == self.step:
            raise KeyboardInterrupt


def scheduled(model=None, **options):
    made = spec(model or mlp(0, nn.BatchNorm1d(96)), scheduler_interval="step", **options)
    return replace(made, scheduler=torch.optim.lr_scheduler.StepLR(made.optimizer, 20, 0.7))


def fit(directory, made=None, workers=2, epochs=2, every=None, listeners=(), data=DIGITS, validation=None):
    made = made or scheduled()
    checkpoints = Checkpoints(directory, every, made)
    settings = FitConfig(
        50, epochs=epochs, listeners=listeners, validates=validation is not None, checkpoints=checkpoints
    )
    return made, train(made, data, workers, settings, validation=validation)


def names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_one_worker_resumes_exactly(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "a", workers=1, every=10, listeners=[Crash(37)])
    (resumed, stats), (whole, _) = fit(tmp_path / "a", workers=1, every=10), fit(tmp_path / "b", workers=1)
    assert stats.examples == 1100
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert resumed.scheduler.state_dict() == whole.scheduler.state_dict()


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_any_worker_count_goes_on_from_the_data_position(tmp_path, workers):
    script, options = Script(tmp_path), {"epochs": 6, "every": 10, "data": DataSet(X, Y)}
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, scheduled(step_fn=script), listeners=[Crash(25)], **options)
    made, stats = fit(tmp_path, scheduled(step_fn=script), workers, **options)
    script.check(made.model, stats, 6, examples=6 * 1400 - 2000)
    assert made.scheduler.last_epoch == 6 * 14


def test_epochs_is_the_total_and_old_checkpoints_are_pruned(tmp_path, caplog):
    first, _ = fit(tmp_path, epochs=4)
    assert names(tmp_path) == [f"checkpoint-00000{n}.safetensors" for n in (2, 3, 4)]
    again, stats = fit(tmp_path, epochs=4)
    assert "already finished" in caplog.text
    assert (stats.examples, len(stats.epoch_losses), again.scheduler.last_epoch) == (0, 4, 56)
    assert torch.equal(weights(again.model), weights(first.model))
    assert fit(tmp_path, again, epochs=5)[1].examples == 1400
    assert again.scheduler.last_epoch == 70


def test_checkpoints_do_not_change_the_result(tmp_path):
    plain = scheduled()
    train(plain, DIGITS, 2, FitConfig(50, epochs=2))
    assert torch.equal(weights(fit(tmp_path, every=3)[0].model), weights(plain.model))


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:99], lambda b: b"", lambda b: b[:-9] + b"123456789"])
def test_a_torn_newest_checkpoint_falls_back_with_a_warning(tmp_path, caplog, damage):
    fit(tmp_path)
    newest = tmp_path / names(tmp_path)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    (tmp_path / ".checkpoint-000003.safetensors.1a2b.partial").write_text("left by a dead driver")
    (tmp_path / "notes.txt").touch()
    assert fit(tmp_path)[1].examples == 1400
    assert f"damaged checkpoint {newest}" in caplog.text
    assert names(tmp_path) == [*(f"checkpoint-00000{n}.safetensors" for n in (1, 2, 3)), "notes.txt"]


def test_what_cannot_be_resumed_is_refused_and_never_overwritten(tmp_path):
    fit(tmp_path, epochs=1)
    (only,) = tmp_path.iterdir()
    stored = only.read_bytes()
    with pytest.raises(TrainingError, match=r"another model .* 1\.weight \(96,\).* 2\.weight \(10, 96\)"):
        fit(tmp_path, scheduled(mlp()))
    with pytest.raises(TrainingError, match=r"the scheduler StepLR .* no scheduler"):
        fit(tmp_path, spec(mlp(0, nn.BatchNorm1d(96))))
    assert only.read_bytes() == stored
    only.write_bytes(stored.replace(b'"format_version":"2"', b'"format_version":"3"'))
    with pytest.raises(TrainingError, match="format version 3"):
        fit(tmp_path)
    only.write_bytes(stored[:99])
    with pytest.raises(TrainingError, match=r"every checkpoint .* is damaged"):
        fit(tmp_path)
    assert list(tmp_path.iterdir()) == [only]


def test_early_stopping_keeps_its_best_epoch_across_a_restart(tmp_path):
    options = {"epochs": 9, "validation": DataSet(DIGITS.features, (DIGITS.labels + 1) % 10)}
    whole, _ = fit(tmp_path / "whole", listeners=[EarlyStopping(3)], **options)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "cut", listeners=[EarlyStopping(3), Crash(35)], **options)
    for examples in (2800, 0):
        resumed, stats = fit(tmp_path / "cut", listeners=[EarlyStopping(3)], **options)
        assert (stats.examples, len(stats.validation_losses)) == (examples, 4)
        assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_full_disk_is_named_and_earlier_checkpoints_stay(small_disk):
    fit(small_disk, epochs=1)
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 8192))
    with pytest.raises(TrainingError, match=r"cannot write .*checkpoint-000002.*No space left"):
        fit(small_disk)
    assert names(small_disk) == ["checkpoint-000001.safetensors", "filler"]
    (small_disk / "filler").unlink()
    assert fit(small_disk)[1].examples == 1400


def test_a_full_disk_under_the_spool_is_named(small_disk, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(small_disk))
    with pytest.raises(TrainingError, match=f"cannot spool the data to {small_disk}: No space left"):
        train(spec(), DataSet(DIGITS.features.repeat(9, 0), DIGITS.labels.repeat(9)), 2, FitConfig(50))


def test_format_version_1_opens(tmp_path):
    """The stored file is never made anew: it stands for what users have on their disks."""
    shutil.copy(STORED / "checkpoint.safetensors", tmp_path / "checkpoint-000001.safetensors")
    made, stats = fit(tmp_path, scheduled(nn.Linear(64, 10)), epochs=5)
    assert (stats.examples, len(stats.epoch_losses), made.scheduler.last_epoch) == (1400, 5, 70)
    assert made.optimizer.state[made.model.weight]["step"] == 70
    assert accuracy(made.model) > 0.85
