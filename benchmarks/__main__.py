"""Every benchmark that this machine can run, each in a process of its own. It takes several hours on two cores."""

import subprocess
import sys

import torch

from sharedtraining.testing import hosts

COMMANDS = {
    "time_to_quality.headline": hosts.unavailable(),
    "time_to_quality.two_workers method loopback": hosts.unavailable(),
    "stragglers.speeds": None,
    "stragglers.link": hosts.unavailable(),
    "stragglers.executors slow growing killed": None,
    "network.codec": None,
    "spark.width": None,
    "spark.shapes": None,
    "embeddings.word2vec gensim mllib workers large": None,
    "embeddings.paramserver latency capacity": None,
    "spark.first_fit": None,
    "spark.predict": None,
    "spark.memory": None,
    "local.one_machine": None,
    "spark.chaos": None,
    "spark.seeded_chaos": None,
    "spark.seeded_chaos --stragglers": None,
    "quality.stability": None,
    "network.gpu": None if torch.cuda.is_available() else "there is no GPU",
}

for command, obstacle in COMMANDS.items():
    print(f"\n## {command}" + (f": skipped, as {obstacle}" if obstacle else ""), flush=True)
    if not obstacle:
        subprocess.run([sys.executable, "-m", *f"benchmarks.{command}".split()], check=True)
