"""One Fashion-MNIST epoch of the 784-1024-1024-10 MLP from a DataFrame, as the first job of a live local[2] session.

The peer is TorchDistributor with DistributedDataParallel, fed in the two ways it can be. Each run has a new session.
Ours also runs with an empty cache of compiled kernels, as on an executor that has never run it.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import numpy as np
import torch
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import DataFrame

from benchmarks.common.local_spark import session, write_parquet
from benchmarks.common.tables import header, row, spread
from benchmarks.common.tasks import WIDE_MLP, fashion_mnist
from sharedtraining import SparkNetwork

STEPS = 469


def ours(frame: DataFrame, directory: str, model: torch.nn.Module) -> float:
    network = SparkNetwork(
        frame.sparkSession, model, loss=WIDE_MLP.loss(), optimizer=WIDE_MLP.optimizer(model.parameters())
    )
    return network.fit(frame).compression


def ddp(model: torch.nn.Module, directory: str | None) -> dict | None:
    """Runs under torchrun. Each rank reads its own Parquet file, or else the partition that Spark hands it."""
    import pyarrow.parquet as pq
    from pyspark.ml.torch.distributor import _get_spark_partition_data_loader

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    if directory is None:
        batches = _get_spark_partition_data_loader(30_000, 64, num_workers=0, prefetch_factor=None)
    else:
        table = pq.read_table(f"{directory}/part-{torch.distributed.get_rank()}.parquet")
        x = torch.tensor(table["features"].combine_chunks().flatten().to_numpy()).view(-1, 784)
        y = torch.tensor(table["label"].to_numpy())
        batches = ((x[index], y[index]) for index in torch.randperm(len(x)).tensor_split(STEPS))
    parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for features, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(parallel(features.float()), labels).backward()
        optimizer.step()
    torch.distributed.barrier()  # Ending the group straight after a step can hang.
    torch.distributed.destroy_process_group()
    return model.state_dict()


def peer_from_frame(frame: DataFrame, directory: str, model: torch.nn.Module) -> float:
    distributor = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False)
    model.load_state_dict(distributor._train_on_dataframe(ddp, frame.repartition(2), model, None))
    return 1.0


def peer_from_files(frame: DataFrame, directory: str, model: torch.nn.Module) -> float:
    """The DataFrame's own files are read, which spares the peer writing it out and any shuffle between workers."""
    model.load_state_dict(TorchDistributor(num_processes=2, local_mode=False, use_gpu=False).run(ddp, model, directory))
    return 1.0


RIVALS = {
    "ours": ours,
    "ours, cold kernel cache": ours,
    "TorchDistributor, DataFrame": peer_from_frame,
    "TorchDistributor, its files": peer_from_files,
}


def run_one(name: str, directory: str) -> None:
    model = WIDE_MLP.build(0)[0]
    with session() as spark:
        frame = spark.read.parquet(directory).cache()
        frame.count()
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            saved = RIVALS[name](frame, directory, model)
        seconds = time.perf_counter() - started
    print(json.dumps([seconds, WIDE_MLP.quality(model), saved]))


def main(repeats: int = 3) -> None:
    results: dict[str, list] = {name: [] for name in RIVALS}
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as cold:
        write_parquet(directory, *fashion_mnist()[0])
        for _ in range(repeats):
            for name in RIVALS:
                command = [sys.executable, "-m", "benchmarks.spark.first_fit", "--one", name, directory]
                cache = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=cold)} if "cold" in name else {}
                output = subprocess.run(
                    command, env=os.environ | cache, capture_output=True, text=True, check=True, timeout=150
                ).stdout
                results[name].append(json.loads(output.splitlines()[-1]))
    header("Trainer", "Seconds", "Against ours", "Accuracy", "Fewer bytes")
    for name, runs in results.items():
        seconds, accuracy, saved = np.array(runs).T
        ratio = median(seconds) / median(run[0] for run in results["ours"])
        row(name, spread(seconds), f"{ratio:.2f}", f"{median(accuracy):.1f}", f"{median(saved):.0f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    run_one(*arguments.one) if arguments.one else main(arguments.repeats)
