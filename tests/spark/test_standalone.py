"""A real standalone cluster, with master, workers and driver on hosts of their own."""

import json
import os
import re
import subprocess
import time

import psutil
import pytest

from sharedtraining.testing import hosts
from sharedtraining.testing.processes import python_workers
from sharedtraining.testing.standalone import FIRST_WORKER, standalone
from tests.faults import suspend
from tests.support import ROOT, wait_until

SCRIPT = """
import json, os, signal, sys
from pathlib import Path
from pyspark.sql import SparkSession
from sharedtraining import Listener, SharedTrainingMaster, TrainingError, TransportConfig
from tests.faults import Script, events, shuffled_frame
from tests.support import network

spark = SparkSession.builder.getOrCreate()
data, script = shuffled_frame(spark), Script(Path(sys.argv[1]))
try:
    nowhere = TransportConfig(controller_address="10.77.0.99", connect_timeout=2)
    network(spark, master=SharedTrainingMaster(transport=nowhere)).fit(data)
except TrainingError as error:
    print("said:", error, flush=True)

class Ask(Listener):
    def on_round(self, run):
        if run.step in (30, 35):
            print("said: switch the link", flush=True)
            os.read(os.open(f"{sys.argv[1]}/answers", os.O_RDONLY), 1)

transport = TransportConfig(network_mask="10.77.0.0/24", port=(40100, 40110), heartbeat_timeout=3)
master = SharedTrainingMaster(None, 32, transport=transport, steps_per_round=1, adaptive=False)
trained = network(spark, master=master, step_fn=script)
stats = trained.fit(data, 5, listeners=[Ask()])
script.check(trained.model, stats, 5)
print("said:", json.dumps([kind for kind, _ in events(stats)]))
"""


@pytest.fixture(scope="module")
def cluster():
    if reason := hosts.unavailable():
        pytest.skip(reason)
    with standalone(2, "1gbit") as running:
        yield running


def test_an_unreachable_coordinator_is_named_and_a_cut_link_is_survived(cluster, tmp_path, request):
    (tmp_path / "script.py").write_text(SCRIPT)
    os.mkfifo(tmp_path / "answers")
    driver = cluster.submit(tmp_path / "script.py", tmp_path, stdout=subprocess.PIPE)
    request.addfinalizer(driver.kill)
    said = (line[6:] for line in driver.stdout if print(line, end="") or line.startswith("said: "))
    assert re.search(r"10\.77\.0\.99:\d+.*controller_address", next(said))
    for up in (False, True):
        assert next(said) == "switch the link\n"
        cluster.hosts.set_link(FIRST_WORKER, up)
        (tmp_path / "answers").write_text("!")
    assert json.loads(next(said)) == ["lost", "returned"]
    assert driver.wait() == 0


def test_the_job_resumes_after_its_driver_was_killed_while_writing_a_checkpoint(cluster, tmp_path):
    config = (ROOT / "conf/digits.toml").read_text().replace("../examples", str(ROOT / "examples"))
    config = config.replace("= 40", "= 20")  # The epochs, and the length of the schedule.
    (tmp_path / "job.toml").write_text('checkpoint_dir = "checkpoints"\n' + config.replace("../output/digits", "out"))
    job = [ROOT / "jobs/train.py", "--config", tmp_path / "job.toml"]
    (tmp_path / "checkpoints").mkdir()
    first = psutil.Process(cluster.submit(*job).pid)

    def half_written():
        return [path for path in (tmp_path / "checkpoints").glob(".checkpoint-*") if path.name > ".checkpoint-000010"]

    while not (tmp_path / "checkpoints/checkpoint-000010.safetensors").exists():
        assert first.status() != psutil.STATUS_ZOMBIE
        time.sleep(0.02)
    # The JVM's other children are short-lived helpers and, at times, a dead shell left by Spark's launch script.
    python = min(python_workers([child.pid for child in first.children()], str(job[0])), key=psutil.Process.create_time)
    while True:  # Stop it when a write is seen, and go on if the write was over by then.
        while not half_written():
            assert python.is_running()
        suspend(python)
        if half_written():
            break
        python.resume()
    workers = python_workers(cluster.hosts.pids(FIRST_WORKER))
    for process in (python, first):
        process.kill()
    assert workers
    wait_until(lambda: not python_workers([process.pid for process in workers]))

    printed = cluster.submit(*job, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).communicate()[0]
    assert int(re.search(r"Resuming from .* at (\d+) epochs", printed)[1]) >= 10
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) >= 97
    assert not half_written()
