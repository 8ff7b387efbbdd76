"""The default changes no step size, decay or weighting; and what cannot be honoured is refused before any step."""

import functools

import numpy as np
import pytest
import schedulefree
import torch
from torch import nn, optim
from torch.nn import functional

from sharedtraining import DataError, DataSet, Listener, TrainingError
from sharedtraining.data.partition import Chunk
from sharedtraining.data.rows import take
from sharedtraining.model.feed import Feed
from sharedtraining.testing.inprocess import train
from sharedtraining.training.config import FitConfig
from sharedtraining.training.strategies.averaging import ParameterAveraging
from sharedtraining.training.strategies.gradient_exchange import GradientExchange
from sharedtraining.training.worker.worker import work
from tests.conformance.losses import cox
from tests.conformance.models import shared_buffer
from tests.conformance.optimizers import Descent, Renamed, Signs
from tests.support import ROUNDED, UPDATES, accuracy, digits, mlp, spec, weights

X, Y = digits()[0]
DIGITS, HELD_OUT = DataSet(X, Y), DataSet(*digits()[1])
STRATEGIES = pytest.mark.parametrize("strategy", [UPDATES, GradientExchange(), ParameterAveraging()], ids=range(3))


def noisy_and_agreed(model, batch):
    """Workers agree on one tensor's gradient. Another's is their own noise, with a drift of a tenth of that."""
    noise = torch.randn(model.noisy.shape, generator=torch.Generator().manual_seed(int(batch.features[0])))
    loss = (model.noisy * (noise + 0.1)).sum() + model.agreed.sum() + (model.unused * 0).sum()
    return loss - loss.detach() + 1


def drift(kind, workers, steps=100):
    sizes = {"noisy": (64, 32), "agreed": (600, 500), "unused": (50,)}
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(size)) for name, size in sizes.items()})
    made = spec(model, kind(model.parameters()), step_fn=noisy_and_agreed)
    return made, DataSet(np.arange(steps * workers, dtype=np.float32))


@pytest.mark.parametrize(
    "kind",
    [
        functools.partial(optim.SGD, lr=1e-3, weight_decay=2),
        functools.partial(Descent, lr=1e-3),
        functools.partial(optim.Adam, lr=1e-3, fused=True),
        functools.partial(Renamed, lr=1e-3, weight_decay=2, fused=True),
        functools.partial(Signs, lr=1e-3, shrink=2),
    ],
    ids=lambda kind: kind.func.__name__,
)
def test_each_tensor_moves_as_far_as_under_ddp(kind):
    (ours, data), (dense, _) = drift(kind, 4), drift(kind, 4)
    train(ours, data, 4, FitConfig(1), strategy=UPDATES)
    for step in range(100):
        sum(noisy_and_agreed(dense.model, DataSet([4 * step + worker])) for worker in range(4)).div(4).backward()
        dense.optimizer.step()
        dense.optimizer.zero_grad()
    moved = [{name: (1 - own).mean().item() for name, own in made.model.items()} for made in (ours, dense)]
    assert moved[0]["agreed"] == pytest.approx(moved[1]["agreed"], rel=0.01)
    assert moved[0]["unused"] == pytest.approx(moved[1]["unused"], rel=0.01)
    assert moved[0]["noisy"] - moved[0]["unused"] == pytest.approx(moved[1]["noisy"] - moved[1]["unused"], rel=0.25)


def test_decay_is_not_scaled_within_a_tensor_on_which_workers_disagree():
    def step_fn(model, batch):
        return (model.weight * torch.randn(model.weight.shape) * (torch.arange(600) < 590)).sum() + 1e6

    model = nn.Linear(600, 500, bias=False)
    nn.init.ones_(model.weight)
    train(
        spec(model, Renamed(model.parameters(), 0.01, weight_decay=1), step_fn=step_fn),
        DIGITS,
        4,
        FitConfig(7),
        strategy=UPDATES,
    )
    assert model.weight[:, 590:].mean().item() == pytest.approx(0.99**50, abs=0.005)


def test_a_worker_counts_by_its_examples():
    def uneven(setup, launch, index, chunks):
        """The first worker keeps a third of its rows."""
        (chunk,) = chunks
        kept = slice(None, None, 1 if index else 3)
        return work(setup, launch, index, [Chunk(chunk.ids[kept], take(chunk.rows, kept))])

    model = nn.ParameterList([torch.zeros(600, 500)])
    made = spec(model, optim.SGD(model.parameters(), 0.01), step_fn=lambda m, b: m[0].sum() * b.features.mean() + 1e9)
    train(made, DataSet(np.arange(1200, dtype=np.float32) % 2), 2, FitConfig(12), task=uneven)
    torch.testing.assert_close(model[0].data, torch.full((600, 500), -0.5 * 0.75), atol=1e-4, rtol=0)


class Prototypes(nn.Module):
    """Useless unless all workers, and the result, have the same random projection."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 10)
        self.register_buffer("order", None)

    def forward(self, x):
        if self.order is None:
            self.order = x.sum(0).argsort()
        return self.head(x[:, self.order])


@pytest.mark.parametrize("workers", [3, 10])
@pytest.mark.parametrize("strategy", [UPDATES, ROUNDED, ParameterAveraging(1)], ids=range(3))
def test_a_buffer_that_training_reads_agrees_across_workers(strategy, workers):
    model = Prototypes()
    train(spec(model, optim.Adam(model.parameters(), 0.05)), DIGITS, workers, FitConfig(8, epochs=4), strategy=strategy)
    assert accuracy(model) > 0.9


def test_a_shared_buffer_is_loaded_on_a_device():
    ours, on_host = spec(shared_buffer(24)), spec(shared_buffer(24))
    train(ours, DIGITS, 1, FitConfig(64), task=functools.partial(work, device="cpu:0"))
    train(on_host, DIGITS, 1, FitConfig(64))
    assert torch.equal(weights(ours.model), weights(on_host.model))
    assert ours.model[1].factors is ours.model[2].factors


@STRATEGIES
def test_a_listener_may_unfreeze_a_layer(strategy):
    model = mlp()
    first = model[0].requires_grad_(False).weight.clone()

    class Unfreeze(Listener):
        def on_epoch(self, run):
            self.moved = not torch.equal(run.snapshot().tensors["0.weight"], first)
            assert self.moved == (run.epoch > 1)
            model[0].requires_grad_(True)

    made = spec(model)
    train(made, DIGITS, 2, FitConfig(50, epochs=3, listeners=[Unfreeze()]), strategy=strategy)
    assert [made.optimizer.state[layer.weight]["step"] for layer in (model[0], model[2])] == [28, 42]


@STRATEGIES
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_schedule_free_optimizer_validates_and_returns_in_its_evaluation_mode(strategy, wrapped):
    def fit(*epochs):
        model = mlp()
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.01)
        optimizer = schedulefree.ScheduleFreeWrapper(optim.SGD(model.parameters(), 0.3)) if wrapped else optimizer
        for earlier, own in epochs:
            stats = train(
                spec(model, optimizer),
                DIGITS,
                2,
                FitConfig(50, 0, earlier, own),
                validation=HELD_OUT,
                strategy=strategy,
            )
        return model, stats

    model, stats = fit((0, 2))
    x, y = map(torch.from_numpy, HELD_OUT)
    assert stats.validation_losses[-1] == pytest.approx(functional.cross_entropy(model(x), y).item(), rel=1e-5)
    torch.testing.assert_close(weights(fit((0, 1), (1, 1))[0]), weights(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("own", [False, True])
def test_a_batch_without_a_label_counts_for_nothing(own):
    labels = np.where(np.arange(40) % 4, -100, Y[:40])
    loss = (lambda scores, y: functional.cross_entropy(scores, y)) if own else nn.CrossEntropyLoss()
    model, data = mlp(), DataSet(X[:40], labels)
    stats = train(spec(model, optim.SGD(model.parameters(), 0.0), loss), data, 2, FitConfig(1), validation=data)
    expected = functional.cross_entropy(model(torch.from_numpy(X[:40])), torch.from_numpy(labels)).item()
    assert (stats.epoch_losses[0], stats.validation_losses[0]) == pytest.approx((expected, expected))


def noise(batch):
    return batch.features + torch.randn_like(batch.features), batch.labels


def private_noise(batch):
    return batch.features + np.random.default_rng().random(), batch.labels


def rare_flip(batch):
    return batch.features.flip(1) if np.random.random() < 1e-6 else batch.features, batch.labels


def by_ink(batch):
    order = batch.features.sum(1).argsort()
    return batch.features[order], batch.labels[order]


LATE_ID = DataSet((16 * X).astype(int), Y)
LATE_ID.features[-1, 0] = 123456789
LATE_WEIGHTS = DataSet(X, Y, weights=np.where(np.arange(len(X)) < 1398, 1.0, 2.0))


@pytest.mark.parametrize(
    ("options", "data", "transform", "message"),
    [
        ({"loss": lambda risk, times: cox(risk[:, 0], times)}, LATE_WEIGHTS, None, "Return a loss for each example"),
        ({"step_fn": lambda m, b: m(b.features).sum()}, LATE_WEIGHTS, None, "step_fn ignores weights"),
        ({}, LATE_ID, None, "holds the integer 123456789"),
        ({}, LATE_WEIGHTS, by_ink, "reorders or drops rows, so weights no longer belongs"),
        ({}, LATE_WEIGHTS, lambda b: (b.features[1:], b.labels[1:]), "reorders or drops rows"),
        *(({}, DIGITS, transform, "Pass a validation_transform") for transform in (noise, private_noise, rare_flip)),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_step(options, data, transform, message):
    class NoStep(Listener):
        def on_round(self, run):
            pytest.fail("a step was taken")

    with pytest.raises(TrainingError, match=message):
        train(spec(**options), data, 2, FitConfig(32, listeners=[NoStep()]), feed=Feed(transform), validation=HELD_OUT)


def test_validation_has_a_transform_of_its_own():
    made = spec()
    doubled = Feed(lambda batch: (2 * batch.features, batch.labels))
    stats = train(made, DIGITS, 2, FitConfig(32), feed=Feed(noise), validation=HELD_OUT, validation_feed=doubled)
    x, y = map(torch.from_numpy, HELD_OUT)
    assert stats.validation_losses == [pytest.approx(functional.cross_entropy(made.model(2 * x), y).item())]


@pytest.mark.parametrize("part", ["features", "labels"])
def test_nan_in_validation_data_is_named(part):
    held_out = DataSet(X[:9].copy(), X[:9, :10].copy())
    getattr(held_out, part)[7, 3] = np.nan
    with pytest.raises(DataError, match=f"{part} holds NaN"):
        train(spec(loss=nn.MSELoss()), DataSet(X, X[:, :10]), 2, FitConfig(200), validation=held_out)


def test_a_transformer_that_computes_its_own_loss_is_accumulated_by_its_tokens():
    transformers = pytest.importorskip("transformers") if torch.__version__ >= "2.6" else pytest.skip("needs torch 2.6")

    def build():
        torch.manual_seed(0)
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
        config = transformers.GPT2Config(vocab_size=17, n_positions=8, n_embd=8, n_layer=1, n_head=2, **dropouts)
        model = transformers.GPT2LMHeadModel(config)
        return model, optim.SGD(model.parameters(), 0.5)

    ids = (16 * X[:16, 8:16]).astype(np.int64)
    labels = np.where(np.arange(8) < np.arange(16)[:, None] % 9, ids, -100)
    (model, optimizer), (plain, plain_optimizer) = build(), build()
    made = spec(model, optimizer, step_fn=lambda m, b: m(b.features, labels=b.labels).loss, accumulation_steps=4)
    train(made, DataSet(ids, labels), 2, FitConfig(2), strategy=GradientExchange())
    plain(torch.from_numpy(ids), labels=torch.from_numpy(labels)).loss.backward()
    plain_optimizer.step()
    torch.testing.assert_close(weights(model), weights(plain), atol=1e-6, rtol=0)


def test_a_compiled_step_fn_stays_compiled_and_counts_its_labels(tmp_path):
    def backend(graph, _):
        (tmp_path / "compiled").touch()
        return graph

    labels = np.where(np.arange(16) % 3, Y[:16], -100)
    step_fn = torch.compile(lambda model, b: functional.cross_entropy(model(b.features), b.labels), backend=backend)
    model, plain = mlp(), mlp()
    train(
        spec(model, optim.SGD(model.parameters(), 1), step_fn=step_fn, accumulation_steps=4),
        DataSet(X[:16], labels),
        1,
        FitConfig(4),
    )
    functional.cross_entropy(plain(torch.from_numpy(X[:16])), torch.from_numpy(labels)).backward()
    optim.SGD(plain.parameters(), 1).step()
    torch.testing.assert_close(weights(model), weights(plain), atol=1e-6, rtol=0)
    assert (tmp_path / "compiled").exists()
