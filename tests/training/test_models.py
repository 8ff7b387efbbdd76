"""Models of unusual build train like any other."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from sharedtraining import DataSet, Listener, MultiDataSet
from sharedtraining.testing.inprocess import train
from sharedtraining.training.config import FitConfig
from sharedtraining.training.spec import TrainingSpec
from tests.support import accuracy, digits, mlp, spec

X, Y = digits()[0]
DIGITS = DataSet(X, Y)


class Odd(nn.Module):
    """Frozen, unused, tied, float64 and channels-last parameters; BatchNorm, dropout, and an infinite buffer."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4))
        self.conv.to(memory_format=torch.channels_last)
        self.frozen, self.unused = nn.Linear(144, 64).requires_grad_(False), nn.Linear(3, 3)
        self.first, self.second, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10).double()
        self.second.weight = self.first.weight
        self.register_buffer("floor", torch.full((10,), -torch.inf), persistent=False)

    def forward(self, x):
        hidden = self.frozen(self.conv(x.view(-1, 1, 8, 8)).flatten(1))
        hidden = nn.functional.dropout(self.second(self.first(hidden).relu()), 0.1, self.training)
        return self.head(hidden.double()).maximum(self.floor)


def test_an_odd_model_trains_over_two_fits():
    torch.manual_seed(0)
    model = Odd()
    before, ours = copy.deepcopy(model), spec(model, torch.optim.Adam(model.parameters(), 0.005, fused=True))
    for fit in range(2):
        train(ours, DIGITS, 3, FitConfig(32, earlier_epochs=3 * fit, epochs=3))
    assert accuracy(model) > 0.93
    assert torch.equal(model.frozen.weight, before.frozen.weight)
    assert torch.equal(model.unused.weight, before.unused.weight)
    assert model.second.weight is model.first.weight
    assert model.head.weight.dtype == torch.float64
    assert model.conv[3].num_batches_tracked == ours.optimizer.state[model.head.weight]["step"] == 2 * 3 * 15
    assert not torch.equal(model.conv[3].running_mean, before.conv[3].running_mean)


@pytest.mark.parametrize(
    "make",
    [lambda p: torch.optim.SparseAdam(p, 0.05), lambda p: torch.optim.SGD(p, 5, momentum=0.5)],
    ids=["adam", "sgd"],
)
def test_sparse_embeddings_learn_and_rows_never_seen_stay(make):
    model = nn.Embedding(5000, 4, sparse=True)
    before, ids = model.weight.detach().clone(), np.arange(4000, dtype=np.int32) % 100
    train(spec(model, make(model.parameters()), max_grad_norm=1.0), DataSet(ids, ids % 4), 2, FitConfig(50, epochs=6))
    assert model.weight[:100].argmax(1).tolist() == [i % 4 for i in range(100)]
    assert torch.equal(model.weight[100:], before[100:])


def test_the_traffic_of_a_sparse_embedding_follows_its_batches_and_not_its_size():
    ids, sent = np.random.default_rng(0).integers(20_000, size=8000), []
    for rows in (20_000, 200_000):
        model, listener = nn.Embedding(rows, 16, sparse=True), LastRoundBytes()
        settings = FitConfig(50, epochs=3, listeners=[listener])
        train(spec(model, torch.optim.SparseAdam(model.parameters(), 2.0)), DataSet(ids, ids % 16), 2, settings)
        assert (model.weight[ids].argmax(1).numpy() == ids % 16).mean() > 0.95
        sent.append(listener.sent[-1] - listener.sent[-11])
    assert sent[1] < 1.5 * sent[0]


class LastRoundBytes(Listener):
    def __init__(self):
        self.sent = []

    def on_round(self, run):
        self.sent.append(run.stats.bytes_sent)


def test_a_step_fn_may_rebind_weights_and_change_frozen_ones():
    model = nn.ModuleDict({"student": mlp(), "teacher": mlp(1).requires_grad_(False)})

    def step_fn(model, batch):
        for own, follower in zip(model.student.parameters(), model.teacher.parameters(), strict=True):
            own.data = own.data.clamp(-2, 2)
            follower.data.lerp_(own.data, 0.2)
        x, y = batch
        return nn.functional.cross_entropy(model.student(x), y)

    train(
        TrainingSpec(model, None, torch.optim.Adam(model.student.parameters(), 0.01), step_fn=step_fn),
        DIGITS,
        2,
        FitConfig(32, epochs=4),
    )
    assert min(accuracy(model.student), accuracy(model.teacher)) > 0.93


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.ink = mlp(), nn.Linear(64, 1)

    def forward(self, top, bottom):
        x = torch.cat([top, bottom], 1)
        return self.classes(x), self.ink(x)


def test_several_inputs_outputs_and_losses_with_masks():
    ink, valid = X.mean(1), np.arange(len(X)) % 2
    data = MultiDataSet(
        [X[:, :32], X[:, 32:]], [np.where(valid, Y, 99), np.where(valid, np.nan, ink)], None, [valid, 1 - valid]
    )
    model = TwoHeads()
    train(spec(model, loss=[nn.CrossEntropyLoss(), nn.MSELoss()]), data, 2, FitConfig(32, epochs=10))
    assert accuracy(model.classes) > 0.92
    assert abs(model.ink(torch.from_numpy(X)).detach().numpy()[:, 0] - ink).mean() < 0.04
