"""A record of rounds whose size is bounded, however long the run."""

from dataclasses import dataclass, field

import numpy as np

MAX_SPANS = 512
WORKER_PHASES = ("data", "compute", "encode", "wait", "apply")


@dataclass
class Span:
    """Sums over consecutive rounds, the last of which ended `end` seconds into the fit.

    `threshold` and `density` are summed over `messages`, and `scale`, the tensors' mean update scale, over `rounds`.
    `worker_seconds` holds each worker's time in each phase.
    """

    end: float = 0.0
    rounds: int = 0
    examples: int = 0
    loss_sum: float = 0.0
    bytes: int = 0
    messages: int = 0
    threshold: float = 0.0
    density: float = 0.0
    steps: int = 0
    scale: float = 0.0
    worker_seconds: dict[int, np.ndarray] = field(default_factory=dict)

    def add_message(self, examples: int, loss: float, threshold: float, density: float) -> None:
        self.examples += examples
        self.loss_sum += loss * examples
        self.messages += 1
        self.threshold += threshold
        self.density += density

    def absorb(self, later: "Span") -> "Span":
        self.end = later.end
        for name in ("rounds", "steps", "scale", "examples", "loss_sum", "bytes", "messages", "threshold", "density"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for worker, seconds in later.worker_seconds.items():
            self.worker_seconds[worker] = self.worker_seconds.get(worker, 0) + seconds
        return self


@dataclass
class History:
    """At most MAX_SPANS spans. When they are full, neighbours merge and later spans cover twice the rounds."""

    spans: list[Span] = field(default_factory=list)
    rounds_per_span: int = 1

    def add(self, round_: Span) -> None:
        if self.spans and self.spans[-1].rounds < self.rounds_per_span:
            self.spans[-1].absorb(round_)
            return
        if len(self.spans) == MAX_SPANS:
            self.spans = [a.absorb(b) for a, b in zip(self.spans[::2], self.spans[1::2], strict=True)]
            self.rounds_per_span *= 2
        self.spans.append(round_)
