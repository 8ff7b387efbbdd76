"""A fit that fails says why, and leaves the model as it was."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from sharedtraining import DataError, DataSet, TrainingError
from sharedtraining.testing.inprocess import train
from sharedtraining.training.config import FitConfig
from sharedtraining.training.strategies import threshold_sharing
from tests.support import digits, mlp, spec, weights

X, Y = digits()[0]
DIGITS = DataSet(X, Y)


class Breaks(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 5:
            raise KeyError("my own bug")
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "data", "error", "message"),
    [
        (Breaks(64, 10), DIGITS, TrainingError, r"KeyError: 'my own bug' \(worker \d on .*epoch 1, round 5\)"),
        (nn.Linear(60, 10), DIGITS, TrainingError, "shapes cannot be multiplied"),
        (nn.Linear(64, 9), DIGITS, DataError, "labels holds 9, but the model has 9 classes"),
        (nn.Linear(64, 10), DataSet(X, Y + 0.5), DataError, "whole numbers"),
        (nn.Linear(64, 10), DataSet(X, np.c_[Y, Y]), DataError, "does not fit the shape"),
        (nn.Linear(64, 10), DataSet(np.where(X == 1, np.nan, X), Y), DataError, "features holds NaN"),
        (nn.Linear(64, 10), DataSet(X * 3e38, Y), TrainingError, "non-finite|NaN or infinity"),
        (nn.Linear(64, 10), DataSet(X), DataError, "no labels"),
        (nn.Linear(64, 10), DataSet(X[:0], Y[:0]), DataError, "empty"),
    ],
)
def test_a_failure_is_one_clear_error_and_changes_nothing(model, data, error, message):
    ours, before, threads = spec(model), weights(model), threading.active_count()
    with pytest.raises(error, match=message):
        train(ours, data, 2, FitConfig(32))
    assert torch.equal(weights(model), before)
    assert not ours.optimizer.state
    assert threading.active_count() <= threads + 1


def test_replicas_that_disagree_fail_the_fit(monkeypatch):
    apply = threshold_sharing.SharingWorkerSide.apply

    def faulty(self, *arguments):
        apply(self, *arguments)
        self._model.shared.buffers[0][3] += 1e-3

    monkeypatch.setattr(threshold_sharing.SharingWorkerSide, "apply", faulty)
    ours = spec()
    with pytest.raises(TrainingError, match="differ from the driver's"):
        train(ours, DIGITS, 2, FitConfig(32))
    assert torch.equal(weights(ours.model), weights(mlp()))
