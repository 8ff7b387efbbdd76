"""PyTorch's own ways to train on several hosts, and DiLoCo, as real processes over Gloo."""

import itertools
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.time_to_quality.dense import batches
from benchmarks.time_to_quality.slowdown import StepClock
from benchmarks.time_to_quality.workloads import Workload
from sharedtraining.memory import keep_freed_memory
from sharedtraining.testing.processes import FORKS, become_worker

PERIODIC = ("Local SGD", "DiLoCo")
_OUTER = {"lr": 0.7, "momentum": 0.5, "nesterov": True}  # The paper's momentum of 0.9 suits far longer runs.


@dataclass(frozen=True)
class Peer:
    """`setting` is PowerSGD's rank, or the steps between two averages. `rate` multiplies dense training's."""

    name: str
    setting: int = 1
    rate: float = 1.0

    def __str__(self) -> str:
        return self.name + f" {self.setting}" * (self.setting > 1) + f" at {self.rate:g}x" * (self.rate != 1)


def train(
    peer: Peer, work: Workload, workers: int, steps: int, clock: StepClock | None = None, hosts: list[str] | None = None
) -> float:
    """The held-out loss after these steps; with a `clock`, nothing is scored."""
    _ = work.data(), work.build(0)  # Here, or every process would fill their caches at once.
    with tempfile.TemporaryDirectory() as directory:
        arguments = peer, replace(work, rate=work.rate * peer.rate), workers, steps, clock, Path(directory)
        processes = [
            FORKS.Process(target=_work, args=(rank, hosts and hosts[rank], *arguments)) for rank in range(workers)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return float(Path(directory, "loss").read_text())


def _work(rank: int, host: str | None, peer: Peer, work: Workload, workers: int, steps: int, clock, directory) -> None:
    """Takes the very batches that our worker of this rank takes, and has the same tuning of threads and malloc."""
    become_worker(rank, host)
    keep_freed_memory()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if host else "lo"
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=workers)
    (model, optimizers, schedulers), (x, y) = work.build(0), map(torch.from_numpy, work.data()[0])
    if clock:
        model.register_forward_pre_hook(clock)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    runner = _with_ddp(peer, model) if peer.name.startswith(("DDP", "PowerSGD")) else model
    anchor = parameters_to_vector(trained).detach() if peer.name == "DiLoCo" else torch.zeros(1)
    outer = torch.optim.SGD([anchor], **_OUTER)
    dist.barrier()
    for step, each in enumerate(itertools.islice(batches(work, workers, 0), steps), 1):
        batch = torch.from_numpy(each[rank])
        work.loss(runner(x.index_select(0, batch)), y.index_select(0, batch)).backward()
        for stepper in [*optimizers, *schedulers]:
            stepper.step()
        model.zero_grad()
        if peer.name in PERIODIC and (step % peer.setting == 0 or step == work.total_steps):
            average_parameters(iter(trained), None)
            if peer.name == "DiLoCo":
                anchor.grad = anchor - parameters_to_vector(trained).detach()
                outer.step()
                vector_to_parameters(anchor.clone(), trained)
    if statistics := [buffer for buffer in model.buffers() if buffer.is_floating_point() and not clock]:
        average_parameters(iter(statistics), None)
    dist.barrier()
    if rank == 0:
        (directory / "loss").write_text("nan" if clock else str(work.held_out_loss(model)))


def _with_ddp(peer: Peer, model: torch.nn.Module) -> torch.nn.Module:
    # PowerSGD gets one bucket: under Gloo, its collectives for several can start in another order on each host.
    bucket = {"bucket_cap_mb": 1024} if peer.name == "PowerSGD" else {}
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False, **bucket)
    if peer.name == "DDP fp16":
        parallel.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif peer.name == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, peer.setting, start_powerSGD_iter=2, orthogonalization_epsilon=1e-8)
        parallel.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return parallel
