"""What the headline benchmark trains. The update rule was tuned on some workloads; the others are only reported."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.common import tasks
from benchmarks.common.tasks import Split
from benchmarks.time_to_quality import datasets, models

CACHE = Path.home() / ".cache/sharedtraining-benchmarks"

Optimizers = list[torch.optim.Optimizer]


def adamw(model: nn.Module, rate: float) -> Optimizers:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [torch.optim.AdamW(trained, rate, betas=(0.9, 0.98), fused=True)]


def sgd_with_decay(model: nn.Module, rate: float) -> Optimizers:
    return [torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True)]


def sparse_adam(model: nn.Module, rate: float) -> Optimizers:
    return [torch.optim.SparseAdam(model.parameters(), rate)]


def sparse_and_dense_adam(model: models.ClickModel, rate: float) -> Optimizers:
    return [*sparse_adam(model.table, rate), torch.optim.Adam(model.top.parameters(), rate, fused=True)]


def muon(model: tasks.Transformer, rate: float) -> Optimizers:
    """Muon for the hidden matrices, and AdamW for the rest."""
    hidden = {parameter: None for parameter in model.layers.parameters() if parameter.ndim == 2}
    others = [parameter for parameter in model.parameters() if parameter not in hidden]
    return [
        torch.optim.Muon(list(hidden), rate, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, rate, fused=True),
    ]


def next_word_loss(output: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(output.flatten(0, 1), labels.flatten())


@dataclass(frozen=True)
class Workload:
    """Any number of workers divide the `joined_batch` among them, so dense training is the same run for all.

    Attributes:
        rate: The best for dense training among its doubles and halves, as `dense.py` finds it.
        steps: The steps of one epoch, which takes the first examples of the data.
    """

    name: str
    is_tuned: bool
    source: Callable[[], tuple[Split, Split]]
    model: Callable[[], nn.Module]
    optimizers: Callable[[nn.Module, float], Optimizers]
    rate: float
    joined_batch: int
    steps: int
    epochs: int = 1
    loss: Callable[..., torch.Tensor] = nn.functional.cross_entropy

    @property
    def total_steps(self) -> int:
        return self.steps * self.epochs

    def data(self) -> tuple[Split, Split]:
        """The training examples and the held-out ones."""
        examples = self.steps * self.joined_batch
        if not (file := CACHE / f"{self.name}-{examples}.npz").exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            training, held_out = self.source()
            assert len(training[0]) >= examples
            np.savez(file, *(part[:examples] for part in training), *held_out)
        x, y, *held = np.load(file).values()
        return (x, y), tuple(held)

    def build(self, seed: int, steps: int | None = None) -> tuple[nn.Module, Optimizers, list]:
        """The model, optimizers and schedulers of a run: a short warm-up, then a straight line to zero."""
        torch.manual_seed(seed)
        model, last = self.model(), steps or self.total_steps
        optimizers = self.optimizers(model, self.rate)

        def share(step: int) -> float:
            return max(0.0, min((step + 1) / (0.05 * last), (1 - step / last) / 0.95, 1.0))

        return model, optimizers, [torch.optim.lr_scheduler.LambdaLR(own, share) for own in optimizers]

    @torch.no_grad()
    def held_out_loss(self, model: nn.Module) -> float:
        x, y = map(torch.from_numpy, self.data()[1])
        return float(np.mean([self.loss(model.eval()(a), b) for a, b in zip(x.chunk(10), y.chunk(10), strict=True)]))


_binary_loss = nn.functional.binary_cross_entropy_with_logits
_characters = functools.partial(tasks.characters, 64_000)
_image_mlp = functools.partial(tasks.mlp, 512)
_encoder = functools.partial(models.Encoder, len(datasets.FIELDS))
_lora = functools.partial(models.Encoder, len(datasets.FIELDS), rank=8)

_ALL = [
    Workload(
        "transformer", True, datasets.word_windows, models.WordTransformer, adamw, 0.01, 64, 200, loss=next_word_loss
    ),
    Workload("resnet", True, datasets.half_size_images, models.residual_cnn, sgd_with_decay, 0.1, 256, 160),
    Workload(
        "clicks", True, datasets.clicks, models.ClickModel, sparse_and_dense_adam, 0.02, 2048, 192, loss=_binary_loss
    ),
    Workload("tabular", True, datasets.block_means, models.tabular_mlp, adamw, 0.02, 512, 116, epochs=4),
    Workload("image-mlp", True, tasks.fashion_mnist, _image_mlp, adamw, 0.008, 512, 116, epochs=2),
    Workload("lstm", False, datasets.word_windows, models.WordLstm, adamw, 0.04, 64, 200, loss=next_word_loss),
    Workload("fine-tuning", False, datasets.definitions, _encoder, adamw, 0.002, 128, 64),
    Workload("lora", False, datasets.definitions, _lora, adamw, 0.01, 128, 64),
    Workload("muon", False, _characters, tasks.Transformer, muon, 0.08, 64, 120),
    Workload("embedding", False, tasks.next_words, tasks.bag, sparse_adam, 0.1, 1024, 192),
]
WORKLOADS = {work.name: work for work in _ALL}
