"""Workers are real processes here, and are killed and frozen for real. `attempts` plays Spark's part."""

import contextlib
import errno
import logging
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import zmq

from sharedtraining import DataSet, Listener, TrainingError, TransportConfig
from sharedtraining.coordination.messages import Hello
from sharedtraining.testing.inprocess import train
from sharedtraining.testing.processes import Attempts
from sharedtraining.training.config import FitConfig
from sharedtraining.training.strategies.averaging import ParameterAveraging
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing
from sharedtraining.training.worker.worker import work
from sharedtraining.transport.codec import encode
from sharedtraining.transport.envelope import Envelope, Tag
from sharedtraining.transport.framing import to_frames
from tests.faults import Script, X, Y, events, freeze, kill
from tests.support import ROUNDED, UPDATES, mlp, spec, weights

QUICK = TransportConfig(connect_timeout=2, heartbeat_timeout=1, slot_timeout=3)
EPOCHS, STEPS = 6, 15


@pytest.fixture
def attempts():
    with Attempts() as running:
        yield running


def fit(script, task, workers=3, listeners=(), config=QUICK, **options):
    made = spec(mlp(0, torch.nn.BatchNorm1d(96)), step_fn=script, scheduler_interval="step")
    # This scheduler raises if it is stepped too often.
    made = replace(made, scheduler=torch.optim.lr_scheduler.OneCycleLR(made.optimizer, 0.02, EPOCHS * STEPS))
    settings = FitConfig(96 // workers, epochs=EPOCHS, listeners=listeners)
    stats = train(made, DataSet(X, Y), workers, settings, transport=config, task=task, **options)
    script.check(made.model, stats, EPOCHS)
    assert made.scheduler.last_epoch == EPOCHS * STEPS
    return made, stats


@pytest.mark.parametrize("step", [1, 9, STEPS * 2, STEPS * EPOCHS])
@pytest.mark.parametrize("strategy", [UPDATES, ROUNDED, ParameterAveraging(1)], ids=range(3))
def test_a_killed_worker_returns_with_the_current_state(tmp_path, attempts, step, strategy):
    made, stats = fit(Script(tmp_path, [(1, step, kill)]), attempts, strategy=strategy)
    assert events(stats) == [("lost", 1), ("returned", 1)]
    assert stats.restarts == 1
    assert stats.events[0].round in range(step - 2, step)
    assert made.optimizer.state[made.model[0].weight]["step"] >= EPOCHS * STEPS


@pytest.mark.parametrize("workers", [1, 3])
def test_all_workers_killed_at_once(tmp_path, attempts, workers):
    _, stats = fit(Script(tmp_path, [(worker, 40, kill) for worker in range(workers)]), attempts, workers)
    assert stats.restarts == workers


def test_a_worker_killed_in_validation_scores_its_share_after_all(tmp_path, attempts):
    held_out = DataSet(X[:90], Y[:90])
    script = Script(tmp_path, [(2, STEPS + 1, kill)])
    _, stats = fit(script, attempts, validation=held_out)
    assert events(stats) == [("lost", 2), ("returned", 2)]
    assert stats.validation_losses == pytest.approx(stats.validation_losses[-1:] * EPOCHS, abs=1e-12)


def test_a_frozen_worker_is_dropped_and_on_waking_is_fenced_and_joins_anew(tmp_path, attempts):
    script = Script(tmp_path, [(0, 20, freeze)])

    class Waker(Listener):
        def on_round(self, run):
            if run.step == 23:
                os.kill(int(script.marker(0).read_text()), signal.SIGCONT)

    _, stats = fit(script, attempts, listeners=[Waker()])
    assert events(stats) == [("lost", 0), ("returned", 0)]


def test_a_slow_worker_is_not_dropped(tmp_path, attempts):
    def hold_the_gil():
        import ctypes

        ctypes.PyDLL(None).sleep(4)

    assert not fit(Script(tmp_path, [(1, 5, hold_the_gil)]), attempts)[1].events


def test_a_worker_gone_for_good_has_its_examples_given_to_the_others(tmp_path, attempts):
    attempts.most = 1
    _, stats = fit(Script(tmp_path, [(2, 20, kill)]), attempts)
    assert events(stats) == [("lost", 2), ("relaunched", None)]
    assert stats.examples_per_worker[2] < 20 * 32


def test_a_speculative_copy_neither_trains_nor_displaces_the_original(tmp_path, attempts):

    launched, copies = [], []

    def task(*arguments):
        launched.append(arguments)
        return attempts(*arguments)

    with ThreadPoolExecutor() as pool:

        class Speculate(Listener):
            def on_start(self, run):
                copies.append(pool.submit(work, *launched[0]))

        with_copy, stats = fit(Script(tmp_path), task, listeners=[Speculate()])
    assert not stats.events
    assert copies[0].result() is None
    assert torch.equal(weights(with_copy.model), weights(fit(Script(tmp_path), attempts)[0].model))


def test_a_crash_that_recurs_at_one_place_surfaces(tmp_path, attempts):
    script = Script(tmp_path, [(1, 1, kill)] * 9)
    with pytest.raises(TrainingError, match="worker 1 died 4 times at the same place"):
        fit(script, attempts)
    assert not script.marker(5).exists()


def test_strangers_at_the_coordinator_change_nothing(tmp_path, attempts):
    endpoints = []

    def task(setup, launch, *arguments):
        endpoints.append(launch.endpoint.endpoint)
        return attempts(setup, launch, *arguments)

    class Strangers(Listener):
        def on_start(self, run):
            endpoint, self.before = endpoints[0], psutil.Process().memory_info().rss
            self.context, self.sockets = zmq.Context(), []
            failure = to_frames(Envelope(Tag.DIRECT).around(encode(Hello(1, 9, ""))))
            for keys, frames in [
                (None, failure),
                (zmq.curve_keypair(), failure),
                (endpoint.client_keys, [bytes(1 << 26)]),
            ]:
                self.sockets.append(stranger := self.context.socket(zmq.DEALER))
                if keys:
                    stranger.curve_serverkey, (stranger.curve_publickey, stranger.curve_secretkey) = (
                        endpoint.server_key,
                        keys,
                    )
                stranger.connect(f"tcp://127.0.0.1:{endpoint.port}")
                stranger.send_multipart(frames)
            greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
            for opening in (np.random.default_rng(0).bytes(99), greeting + b"\x06" + (1 << 33).to_bytes(8)):
                with socket.create_connection(("127.0.0.1", endpoint.port), 2) as raw, contextlib.suppress(OSError):
                    raw.sendall(opening + bytes(1 << 20))

        def on_end(self, run):
            self.context.destroy(0)
            assert psutil.Process().memory_info().rss - self.before < 200e6

    disturbed, stats = fit(Script(tmp_path), task, listeners=[Strangers()])
    assert not stats.events
    assert torch.equal(weights(disturbed.model), weights(fit(Script(tmp_path), attempts)[0].model))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("strategy", [ThresholdSharing(), ParameterAveraging(1)], ids=range(2))
def test_batchnorm_statistics_outlive_the_loss_of_all_workers_in_the_last_step(tmp_path, attempts, workers, strategy):
    script = Script(tmp_path, [(worker, STEPS * EPOCHS, kill) for worker in range(workers)])
    made, _ = fit(script, attempts, workers, strategy=strategy)
    assert made.model[1].num_batches_tracked >= STEPS * EPOCHS - 9


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def lose_the_gpu():
    raise RuntimeError("CUDA error: unspecified launch failure")


def lose_the_store():
    raise OSError("AWS Error NETWORK_CONNECTION during GetObject operation")


@pytest.mark.parametrize("trouble", [fill_the_disk, lose_the_gpu, lose_the_store])
def test_trouble_of_one_host_gets_another_attempt(tmp_path, attempts, trouble):
    _, stats = fit(Script(tmp_path, [(1, 20, trouble)]), attempts)
    assert events(stats) == [("lost", 1), ("returned", 1)]
    assert "Error" in stats.events[0].detail


def test_a_worker_connects_again_while_the_driver_is_busy(tmp_path, attempts):
    class Busy(Listener):
        def on_round(self, run):
            if run.step == 19:
                time.sleep(QUICK.connect_timeout + 2)

    _, stats = fit(Script(tmp_path, [(1, 20, kill)]), attempts, listeners=[Busy()])
    assert events(stats) == [("lost", 1), ("returned", 1)]


def test_a_stuck_worker_is_named_with_its_stack(tmp_path, attempts, caplog):
    def wait_for_my_database():
        while not (tmp_path / "logged").exists():
            time.sleep(0.05)

    handler = logging.Handler()
    handler.emit = lambda _: (tmp_path / "logged").touch()
    with mock.patch.object(logging.getLogger("sharedtraining"), "handlers", [handler]):
        assert not fit(Script(tmp_path, [(2, 5, wait_for_my_database)]), attempts)[1].events
    assert re.search(r"(?s)Worker 2 on \S+ has been in one call for \d+ s.*in wait_for_my_database", caplog.text)
