"""The tests' seeded chaos runs on real executors, for many seeds. Any run that fails a check ends the benchmark."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.common.local_spark import session
from benchmarks.common.tables import header, row
from sharedtraining.testing.chaos import VICTIMS
from tests import chaos


def among_stragglers(seeds: int, first: int) -> None:
    header("Seed", "Events")
    for seed in range(first, first + seeds):
        with tempfile.TemporaryDirectory() as directory:
            row(seed, ", ".join(sorted(chaos.stragglers(Path(directory), seed))))


def main(seeds: int, first: int) -> None:
    header("Work", "Seed", "Killed", "Seconds")
    settings = {"spark.deploy.maxExecutorRetries": "-1", "spark.locality.wait": "0s", "spark.sql.shuffle.partitions": 4}
    with session("local-cluster[2,1,1024]", **settings) as spark:
        spark.sparkContext.setLogLevel("OFF")
        for seed in range(first, first + seeds):
            run, started = chaos.word2vec if seed % 4 == 3 else chaos.train, time.perf_counter()
            with tempfile.TemporaryDirectory() as directory:
                killed, _ = run(spark, Path(directory), seed, VICTIMS)
            strikes = "; ".join(f"{victim} at {moment}" for moment, victim in killed.items())
            row(run.__name__, seed, strikes, round(time.perf_counter() - started))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--stragglers", action="store_true", help="without Spark: slow workers, stalls and resumes too")
    arguments = parser.parse_args()
    (among_stragglers if arguments.stragglers else main)(arguments.seeds, arguments.first)
