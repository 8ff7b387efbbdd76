"""Whole fits over each topology. Multicast runs only between hosts of the test's own."""

import psutil
import pytest
import torch

from sharedtraining import DataSet, Listener, TransportConfig
from sharedtraining.testing.hosts import Hosts, inside
from sharedtraining.testing.inprocess import train
from sharedtraining.testing.processes import Attempts
from sharedtraining.training.config import FitConfig
from sharedtraining.training.strategies.gradient_exchange import GradientExchange
from sharedtraining.transport import fanout
from tests.faults import Script, X, Y, events, kill, suspend
from tests.support import ROUNDED, UPDATES, accuracy, digits, spec, weights, wide_mlp

EPOCHS = 8
RULES = """
table ip faults {
    chain out { type filter hook output priority 0; %s }
    chain in { type filter hook input priority 0; %s }
}
"""


def fit(script, workers, config, task, listeners=(), **options):
    made = spec(step_fn=script)
    settings = FitConfig(128 // workers, epochs=EPOCHS, listeners=listeners)
    stats = train(made, DataSet(X, Y), workers, settings, transport=config, task=task, **options)
    script.check(made.model, stats, EPOCHS)
    return weights(made.model), stats


@pytest.mark.parametrize(
    ("topology", "workers", "compression"), [("star", 10, True), (None, 7, True), ("mesh", 3, False)]
)
def test_many_workers_agree_learn_and_repeat_exactly(topology, workers, compression, monkeypatch):
    monkeypatch.setattr(fanout, "MOST_OWNERS", 4)

    def run():
        made, strategy = spec(), UPDATES if compression else GradientExchange()
        train(
            made,
            DataSet(*digits()[0]),
            workers,
            FitConfig(160 // workers, epochs=9),
            strategy=strategy,
            transport=TransportConfig(topology),
        )
        return made.model

    first = run()
    assert accuracy(first) > 0.93
    assert torch.equal(weights(first), weights(run()))


@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_what_owners_hold_back_is_in_the_result(topology, monkeypatch):
    """Under a constant gradient and plain SGD, every weight must move by exactly rate times steps."""
    monkeypatch.setattr(GradientExchange, "seed", lambda *_: None)  # The first steps are not rounded.
    model = torch.nn.Linear(400, 400, bias=False)
    pull, before = torch.randn(400, 400), model.weight.detach().clone()
    made = spec(model, torch.optim.SGD(model.parameters(), 0.01), step_fn=lambda m, _: (m.weight * pull).sum() + 1e9)
    train(
        made,
        DataSet(X[: 11 * 20], Y[: 11 * 20]),
        11,
        FitConfig(1),
        strategy=UPDATES,
        transport=TransportConfig(topology),
    )
    torch.testing.assert_close(model.weight, before - 0.2 * pull, atol=2e-4, rtol=0)


def test_a_download_stops_growing_with_the_workers():
    def download(workers):
        sizes = []

        class Meter(Listener):
            def on_round(self, run):
                sizes.append(run.stats.bytes_received / workers)

        model = torch.nn.Sequential(torch.nn.Linear(64, 4000), torch.nn.ReLU(), torch.nn.Linear(4000, 10))
        train(
            spec(model),
            DataSet(*digits()[0]),
            workers,
            FitConfig(4, max_steps=14, listeners=[Meter()]),
            transport=TransportConfig("star"),
            strategy=UPDATES,
        )
        return sizes[-1] - sizes[9]

    assert download(24) < 1.1 * download(9)


@pytest.mark.parametrize("compression", [True, False])
@pytest.mark.parametrize("faults", [[(0, 14, kill)], [(5, 14, kill)], [(0, 1, kill), (1, 20, kill), (4, 20, kill)]])
def test_when_an_owner_dies_the_others_miss_no_round(tmp_path, faults, compression):
    with Attempts() as attempts:
        strategy = UPDATES if compression else GradientExchange()
        _, stats = fit(Script(tmp_path, faults), 6, TransportConfig(), attempts, strategy=strategy)
    assert sorted(events(stats)) == sorted((kind, worker) for worker, _, _ in faults for kind in ("lost", "returned"))
    for worker in set(range(6)) - {worker for worker, _, _ in faults}:
        assert all(worker in span.worker_seconds for span in stats.history.spans)


def test_an_owner_that_freezes_within_a_round_is_stood_in_for(tmp_path):
    script = Script(tmp_path, [(0, 1, int)])

    class Freezer(Listener):
        def on_round(self, run):
            if run.step == 14:
                self.owner = psutil.Process(int(script.marker(0).read_text()))
                suspend(self.owner)
            elif run.step == 17:
                self.owner.resume()

    with Attempts() as attempts:
        _, stats = fit(script, 6, TransportConfig(heartbeat_timeout=2), attempts, [Freezer()])
    assert events(stats) == [("lost", 0), ("returned", 0)]


@pytest.mark.parametrize("strategy", [UPDATES, ROUNDED], ids=range(2))
def test_the_drivers_link_carries_one_model_for_a_round_and_for_a_snapshot(strategy):
    readings = {}

    class Meter(Listener):
        uses_model = False

        def on_round(self, run):
            readings[run.step] = run.stats.driver_bytes, run.stats.bytes_sent + run.stats.bytes_received

    model = wide_mlp()
    made, size = spec(model, torch.optim.SGD(model.parameters(), 0.1)), 4 * len(weights(model))
    settings = FitConfig(10, epochs=2, max_steps=19, listeners=[Meter()])
    train(made, DataSet(*digits()[0]), 8, settings, strategy=strategy, validation=DataSet(*digits()[1]))
    driver, workers = (after - before for before, after in zip(readings[10], readings[17], strict=True))
    assert driver < workers / 8
    assert size < readings[19][0] - readings[18][0] < 1.6 * size  # A validation lies between these.


@pytest.fixture
def hosts(namespaces):
    with Hosts(9) as made:
        yield made


def fit_on(hosts, directory, topology, faults=()):
    config = TransportConfig(topology, controller_address=hosts.ip(0), connect_timeout=2)
    with Attempts([hosts.path(host) for host in range(1, 9)]) as attempts, inside(hosts.path(0)):
        return fit(Script(directory, faults), 8, config, attempts)


def test_multicast_sends_a_round_once_and_repairs_loss_reordering_and_duplicates(hosts, tmp_path, caplog):
    lossless, clean = fit_on(hosts, tmp_path, "multicast")
    assert hosts.traffic(0)[0] < 2 * hosts.traffic(1)[1]
    twice, late = "dup to 239.255.77.77 device eth0", 'meta priority set "1:2"'
    hosts.filter(0, RULES % ("".join(f"udp dport 59876 numgen random mod 10 0 {fate};" for fate in (twice, late)), ""))
    hosts.add_slow_lane(0)
    for host in range(1, 9):
        hosts.filter(host, RULES % ("", "udp dport 59876 numgen random mod 20 0 drop;"))
    lossy, repaired = fit_on(hosts, tmp_path, "multicast")
    assert torch.equal(lossy, lossless)
    assert repaired.bytes_received > 1.03 * clean.bytes_received
    assert not caplog.messages


def test_without_multicast_training_goes_on_over_unicast_and_says_so_once(hosts, tmp_path, caplog):
    for host in range(2, 9):
        hosts.filter(host, RULES % ("", "udp dport 59876 drop;"))
    _, stats = fit_on(hosts, tmp_path, "multicast", [(0, 30, kill)])
    assert ["does not carry multicast" in message for message in caplog.messages].count(True) == 1
    assert stats.restarts == 1


def test_workers_that_cannot_reach_each_other_go_through_the_coordinator(hosts, tmp_path, caplog):
    hosts.filter(1, RULES % ("", f"ip saddr != {hosts.ip(0)} drop;"))
    assert not fit_on(hosts, tmp_path, "mesh")[1].events
    assert len(caplog.messages) == 1
    assert f"cannot reach another at {hosts.ip(1)}" in caplog.text


def test_a_link_between_two_workers_that_fails_within_a_fit_loses_nobody(hosts, tmp_path, caplog):
    class Cutter(Listener):
        def on_round(self, run):
            if run.step == 14:
                hosts.filter(1, RULES % ("", f"ip saddr {hosts.ip(2)} drop;"))

    config, script = (
        TransportConfig(controller_address=hosts.ip(0), connect_timeout=1, heartbeat_timeout=1),
        Script(tmp_path),
    )
    with Attempts([hosts.path(host) for host in range(1, 5)]) as attempts, inside(hosts.path(0)):
        assert not fit(script, 4, config, attempts, [Cutter()])[1].events
    assert "cannot reach another" in caplog.text
