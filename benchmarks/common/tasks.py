"""The models and data that the benchmarks train. The data comes from Debian's dataset-fashion-mnist and dict-gcide."""

import functools
import gzip
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

FASHION = Path("/usr/share/datasets/fashion-mnist")
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
ALPHABET = 28
HASHES = 300_000

Split = tuple[np.ndarray, np.ndarray]


@functools.cache
def fashion_mnist() -> tuple[Split, Split]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    def split(prefix: str) -> Split:
        images = read(f"{prefix}-images-idx3", 16).reshape(-1, 784).astype(np.float32) / 255
        return images, read(f"{prefix}-labels-idx1", 8).astype(np.int64)

    return split("train"), split("t10k")


@functools.cache
def gcide_text() -> str:
    """The dictionary in lower-case letters, without its markup, one entry's paragraph on each line."""
    text = gzip.decompress(GCIDE.read_bytes()).decode("latin-1").lower()
    text = re.sub(r"\[[^\]]*\]|\\[^\\\n]*\\|<[^>]*>", " ", text)
    paragraphs = (re.sub(r"[^a-z]+", " ", paragraph).strip() for paragraph in text.split("\n\n"))
    return "\n".join(filter(None, paragraphs))


@functools.cache
def characters(windows: int, length: int = 32) -> tuple[Split, Split]:
    """Disjoint windows of GCIDE, each with the next characters as its labels."""
    codes = np.frombuffer(gcide_text().encode(), np.uint8).astype(np.int64)
    codes = np.where(codes >= ord("a"), codes - ord("a") + 2, codes == ord(" "))
    rows = np.random.default_rng(0).permutation(
        codes[: len(codes) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    )
    test, train = rows[:4000], rows[4000 : 4000 + windows]
    return (train[:, :-1], train[:, 1:]), (test[:, :-1], test[:, 1:])


@functools.cache
def next_words() -> tuple[Split, Split]:
    """Places in GCIDE where one of its 32 commonest words stands, each with hashes of the words before it."""
    words = pc.split_pattern(pa.array([gcide_text().replace("\n", " ")]), " ").flatten().dictionary_encode()
    ids = words.indices.to_numpy().astype(np.int64)
    ranks = np.argsort(np.argsort(-np.bincount(ids), kind="stable"))[ids]
    at = np.random.default_rng(0).permutation(2 + np.flatnonzero(ranks[2:] < 32))[:220_000]
    first, second = ids[at - 1], ids[at - 2]
    x = np.stack([3 * first, 3 * second + 1, 3 * (first * 7919 + second) + 2], 1) % HASHES
    return (x[20_000:], ranks[at[20_000:]]), (x[:20_000], ranks[at[:20_000]])


@functools.cache
def ill_conditioned(outputs: int = 1) -> tuple[Split, Split]:
    """A linear problem with 200 correlated inputs whose mean is not zero."""
    random = np.random.default_rng(0)
    mixing = random.standard_normal((200, 200)) / np.arange(1, 201)[:, None] ** 0.7 / 4
    x = (random.standard_normal((36_000, 200)) @ mixing + 0.2).astype(np.float32)
    y = (x @ random.standard_normal((200, outputs)) / 4 + 0.1 * random.standard_normal((len(x), outputs))).astype(
        np.float32
    )
    return (x[:32_000], y[:32_000]), (x[32_000:], y[32_000:])


def mlp(width: int = 256) -> nn.Module:
    return nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def cnn(channels: int = 8, hidden: int = 128) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = [nn.Flatten(), nn.Linear(2 * channels * 49, hidden), nn.ReLU(), nn.Linear(hidden, 10)]
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *block(1, channels), *block(channels, 2 * channels), *head)


def bag() -> nn.Module:
    return nn.EmbeddingBag.from_pretrained(torch.zeros(HASHES, 32), freeze=False, mode="sum", sparse=True)


class Transformer(nn.Module):
    """A causal character model. Its classes are on axis 1, as CrossEntropyLoss wants them."""

    def __init__(self, width: int = 64, layers: int = 2, length: int = 32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(ALPHABET, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, ALPHABET))
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, self.causal, is_causal=True)
        return self.head(hidden).transpose(1, 2)


def adam(rate: float) -> Callable[..., torch.optim.Optimizer]:
    return functools.partial(torch.optim.Adam, lr=rate, fused=True)


def sgd(rate: float) -> Callable[..., torch.optim.Optimizer]:
    return functools.partial(torch.optim.SGD, lr=rate, momentum=0.9)


@dataclass(frozen=True)
class Task:
    """`measure` is "accuracy", in points, or "loss"; both on held-out data."""

    data: Callable[[], tuple[Split, Split]]
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    batch_size: int
    measure: str = "accuracy"
    loss: Callable[[], nn.Module] = nn.CrossEntropyLoss

    def build(self, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(seed)
        model = self.model()
        return model, self.optimizer(model.parameters())

    @torch.no_grad()
    def quality(self, model: nn.Module, held_out: Split | None = None) -> float:
        x, y = map(torch.from_numpy, held_out or self.data()[1])
        output = torch.cat([model.eval()(batch) for batch in x.split(500)])
        model.train()
        if self.measure == "loss":
            return self.loss()(output, y).item()
        return 100 * (output.argmax(1) == y).double().mean().item()


def decay(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    """The full rate for half of the run, then linearly down to zero."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, min(1.0, 2 * (1 - step / steps))))


WIDE_MLP = Task(fashion_mnist, functools.partial(mlp, 1024), adam(1e-3), 64)
