"""The tabular MLP on 8 real executors: one is slow, most are held by another job at first, or one is killed every 30 s.

Steps are sleeps, so nobody gains from the cores of the dead. The JVMs and the imports do share the two cores.
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.common.local_spark import session, write_parquet
from benchmarks.common.tables import header, row
from benchmarks.stragglers.speeds import BATCH, WORK, WORKERS, speed
from benchmarks.stragglers.troubles import Trouble
from sharedtraining import Listener, SharedTrainingMaster, SparkNetwork

EPOCHS, KILL_SECONDS, RELEASE_SECONDS = 6, 30, 10


class Killer(Listener):
    uses_model = False

    def on_start(self, run) -> None:
        self.last, self.random = time.monotonic(), random.Random(0)

    def on_round(self, run) -> None:
        if time.monotonic() - self.last > KILL_SECONDS:
            family = psutil.Process().children(recursive=True)
            jvms = [own for own in family if own.name() == "java" and "ExecutorBackend" in " ".join(own.cmdline())]
            victim, self.last = self.random.choice(jvms), time.monotonic()
            for process in [victim, *victim.children(recursive=True)]:
                process.kill()


class Release(Listener):
    """Ends the other job, and notes how long it then takes until a round has all workers."""

    uses_model = False

    def __init__(self, flag: Path):
        self.flag, self.released, self.seconds = flag, None, float("inf")

    def on_start(self, run) -> None:
        self.started = run.stats.clock()

    def on_round(self, run) -> None:
        if self.released is None and run.stats.clock() > self.started + RELEASE_SECONDS:
            self.flag.touch()
            self.released = run.stats.clock()
        if self.released and len(run.stats.history.spans[-1].worker_seconds) == WORKERS:
            self.seconds = min(self.seconds, run.stats.clock() - self.released)


def fit(frame, kind: str, *listeners: Listener):
    model, optimizers, schedulers = WORK.build(0, EPOCHS * WORK.steps)
    model.register_forward_pre_hook(Trouble(kind, WORKERS, BATCH))
    options = {"optimizer": optimizers, "scheduler": schedulers, "scheduler_interval": "step"}
    network = SparkNetwork(
        frame.sparkSession, model, loss=WORK.loss, master=SharedTrainingMaster(WORKERS, BATCH), **options
    )
    stats = network.fit(frame, EPOCHS, listeners=listeners)
    assert stats.examples == EPOCHS * WORK.steps * WORK.joined_batch
    return stats, WORK.held_out_loss(model)


def growing(frame, directory: Path):
    def hold(slot: int) -> None:
        (directory / f"held-{slot}").touch()
        while not (directory / "free").exists():
            time.sleep(0.05)

    release, held = Release(directory / "free"), WORKERS * 3 // 4
    with ThreadPoolExecutor() as pool:
        pool.submit(frame.sparkSession.sparkContext.parallelize(range(held), held).foreach, hold)
        while len(list(directory.glob("held-*"))) < held:
            time.sleep(0.05)
        try:
            stats, loss = fit(frame, "none", release)
        finally:
            release.flag.touch()
    return (
        stats,
        loss,
        f"first round after {release.started:.1f} s; at full size {release.seconds:.1f} s after the rest came",
    )


def main(parts: list[str]) -> None:
    settings = {"spark.deploy.maxExecutorRetries": "-1", "spark.executorEnv.PYTHONPATH": str(Path.cwd())}
    with tempfile.TemporaryDirectory() as directory, session(f"local-cluster[{WORKERS},1,1024]", **settings) as spark:
        spark.sparkContext.setLogLevel("OFF")
        frame = spark.read.parquet(write_parquet(Path(directory, "data"), *WORK.data()[0]))
        calm, calm_loss = fit(frame, "none")
        print(f"Undisturbed: {speed(calm):.0f} examples a second, and a loss of {calm_loss:.4f}")
        header("Trouble", "Speed, of the undisturbed", "Loss", "")
        for part in parts:
            if part == "growing":
                stats, loss, words = growing(frame, Path(directory))
            elif part == "slow":
                stats, loss = fit(frame, "one slow")
                words = f"{Trouble('one slow', WORKERS, BATCH).possible():.0%} is possible"
            else:
                stats, loss = fit(frame, "none", Killer())
                words = ", ".join(
                    f"{e.kind} at {e.seconds:.0f} s" for e in stats.events if e.kind not in ("lent", "late")
                )
            row(part, f"{speed(stats) / speed(calm):.0%}", f"{loss / calm_loss - 1:+.1%}", words)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["slow", "growing", "killed"])
    main(**vars(parser.parse_args()))
