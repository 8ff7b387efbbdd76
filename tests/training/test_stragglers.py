"""Adaptive fits whose workers are slow, stall and die: on real processes, and the decisions on made-up rounds."""

import datetime
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

from sharedtraining import DataSet, Listener, TransportConfig
from sharedtraining.data import portable
from sharedtraining.data.order import PARTS
from sharedtraining.data.rows import objects
from sharedtraining.data.sparse import SparseRow
from sharedtraining.testing.inprocess import train
from sharedtraining.testing.processes import Attempts
from sharedtraining.training.config import FitConfig
from sharedtraining.training.coordinator.pacing import Pacer
from sharedtraining.training.messages import WorkerStats
from sharedtraining.transport import attendance, fanout
from tests.chaos import stragglers
from tests.faults import Script, X, Y, worker_index
from tests.support import ROUNDED, UPDATES, spec, wait_until


def paced(seconds_of, workers=6, steps=1, exchange=0.005):
    """`seconds_of(worker, share of a batch)` is a step's time."""
    pacer = Pacer(64)
    for _ in range(60):
        round_ = []
        for worker in range(workers):
            load = pacer.loads.get(worker, 1) * steps
            own, parts = (round(load), PARTS) if load >= 1 else (1, round(load * PARTS))
            micros = [0, round(1e6 * own * seconds_of(worker, parts / PARTS)), 0, round(1e6 * exchange), 0]
            round_.append(WorkerStats(worker, micros, own, 4 * own * parts, parts=own * parts))
        late = [own for own in round_ if own.worker in pacer.trailing]
        pacer.observe([own for own in round_ if own not in late], late)
        pacer.set_pace(range(workers), steps, True)
    return pacer


def test_a_slow_worker_gets_a_smaller_batch_or_fewer_steps():
    assert paced(lambda worker, share: 0.1 * share * (4 if worker == 2 else 1)).loads == {2: pytest.approx(0.25)}
    fixed_steps = paced(lambda worker, _: 0.1 * (4 if worker == 2 else 1), steps=8)
    assert (fixed_steps.loads, fixed_steps.trailing) == ({2: pytest.approx(0.25)}, set())


def test_a_worker_that_a_smaller_batch_does_not_help_keeps_its_batch_and_is_not_waited_for():
    pacer = paced(lambda worker, _: 0.1 * (4 if worker == 2 else 1))
    assert (pacer.loads, pacer.trailing) == ({2: 1}, {2})
    assert pacer.grace(1) < 0.03


def test_noise_and_a_dear_exchange_leave_the_loads_equal():
    noise = random.Random(0)
    assert not paced(lambda _, share: 0.1 * share * noise.uniform(0.93, 1.07)).loads
    assert not paced(lambda worker, share: 0.001 * share * (1 + worker), exchange=0.1).loads


def node(rank, missing=None, head=None):
    return attendance.Node(bytes([rank]), rank, missing=missing, head=head)


@pytest.mark.parametrize(
    ("nodes", "late"),
    [
        ([node(0, {2}), node(1, {2}), node(2)], {2}),
        ([node(0, {2}), node(1), node(2)], None),  # Another owner may have its share.
        ([node(0, {2}), node(1, head=[]), node(2)], set()),  # That one has merged it, so all must.
        ([node(0, {1, 2}), node(1, {2}), node(2)], {2}),
    ],
)
def test_a_worker_is_absent_only_if_no_owner_has_its_share(nodes, late):
    assert attendance.ruling(nodes, 3) == late


def test_rows_of_any_plain_kind_come_back_as_they_were():
    values = ["é", b"\0", bytearray(b"a"), None, [1, (2.5, True)], {"a": [1]}, SparseRow(9, "f", b"", b""), np.int8(3)]
    arrays = [np.arange(6, dtype="f2").reshape(2, 3), objects(["a", "b"])]
    rows = {("features", "x"): objects(values + arrays), ("labels", None): np.arange(10)}
    back = portable.from_columns(portable.to_columns(rows))
    assert repr(back) == repr(rows)
    with pytest.raises(TypeError, match="hold a date"):
        portable.to_columns({("features", None): objects([datetime.date.min])})


@dataclass
class Held(Script):
    """Worker 1 stays in its 20th step until a file shows."""

    def __call__(self, model, batch):
        if (worker_index(), self.steps) == (1, 19):
            (self.directory / "held").touch()
            wait_until((self.directory / "free").exists)
        return super().__call__(model, batch)


@dataclass
class Release(Listener):
    """Frees it once the others have gone on for some rounds."""

    directory: Path
    after: int
    rounds: list = field(default_factory=list)
    uses_model = False

    def on_round(self, run):
        if (self.directory / "held").exists() and not (self.directory / "free").exists():
            self.rounds.append(run.step)
            if len(self.rounds) == self.after:
                (self.directory / "free").touch()


@pytest.mark.parametrize("strategy", [UPDATES, ROUNDED], ids=range(2))
@pytest.mark.parametrize(("topology", "owners"), [("star", 4), ("mesh", 4), ("mesh", 1)])
def test_rounds_go_on_without_a_stalled_worker_and_its_update_joins_later(
    tmp_path, strategy, topology, owners, monkeypatch
):
    monkeypatch.setattr(fanout, "MOST_OWNERS", owners)
    script = Held(tmp_path)
    made, settings = spec(step_fn=script), FitConfig(4, epochs=2, listeners=[Release(tmp_path, 10)], adaptive=True)
    with Attempts() as attempts:
        stats = train(
            made, DataSet(X, Y), 4, settings, strategy=strategy, transport=TransportConfig(topology), task=attempts
        )
    script.check(made.model, stats, 2)
    assert ("late", 1) in [(event.kind, event.worker) for event in stats.events]


def test_a_worker_that_is_too_far_behind_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(attendance, "MOST_ROUNDS_BEHIND", 5)
    wait, release = fanout.Fanout.wait_for_stragglers, Release(tmp_path, 50)

    def freeing(own, poll, for_all):
        def polling():
            if (tmp_path / "held").exists():
                (tmp_path / "free").touch()
            poll()

        wait(own, polling, for_all)

    monkeypatch.setattr(fanout.Fanout, "wait_for_stragglers", freeing)
    with Attempts() as attempts:
        settings = FitConfig(4, listeners=[release], adaptive=True)
        train(spec(step_fn=Held(tmp_path)), DataSet(X, Y), 4, settings, strategy=ROUNDED, task=attempts)
    assert 0 < len(release.rounds) <= 6


@dataclass
class Slow(Script):
    def __call__(self, model, batch):
        time.sleep(batch.num_examples * (2e-3 if worker_index() == 2 else 2e-4))
        return super().__call__(model, batch)


def test_the_others_take_over_a_slow_workers_examples_and_the_schedule_ends_where_it_would(tmp_path):
    script, made = Slow(tmp_path), spec()
    schedule = torch.optim.lr_scheduler.LinearLR(made.optimizer, 1, 0.5, 1000)
    made = spec(made.model, made.optimizer, step_fn=script, scheduler=schedule, scheduler_interval="step")
    with Attempts() as attempts:
        stats = train(made, DataSet(X, Y), 3, FitConfig(32, epochs=6, adaptive=True), strategy=ROUNDED, task=attempts)
    script.check(made.model, stats, 6)
    assert stats.examples_per_worker[2] < 0.6 * stats.examples_per_worker[0]
    assert {("slow", 2), ("lent", 2)} <= {(event.kind, event.worker) for event in stats.events}
    assert f"Worker 2 on {stats.hosts[2]} was slow" in stats.to_html()
    assert schedule.last_epoch == 6 * 15


def test_max_steps_ends_with_the_schedule_though_smaller_batches_take_more_steps(tmp_path):
    made = spec()
    schedule = torch.optim.lr_scheduler.LinearLR(made.optimizer, 1, 0.5, 40)
    made = spec(made.model, made.optimizer, step_fn=Slow(tmp_path), scheduler=schedule, scheduler_interval="step")
    with Attempts() as attempts:
        settings = FitConfig(32, epochs=6, max_steps=40, adaptive=True)
        stats = train(made, DataSet(X, Y), 3, settings, strategy=ROUNDED, task=attempts)
    assert stats.rounds > 40 == schedule.last_epoch


@pytest.mark.parametrize("seed", range(6))
def test_each_example_counts_once_through_lending_stalls_deaths_and_resumes(tmp_path, seed):
    assert {"lost", "returned", "lent"} <= stragglers(tmp_path, seed)
