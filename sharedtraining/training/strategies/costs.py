"""What a step and an exchange cost, in seconds: measured, or else estimated from the model and its first batch.

The estimates are for one ordinary core and a link of 1 Gbit/s with a round trip of 1 ms. They are right to within a
factor of about two, which is enough to tell a cheap exchange from a dear one, and they are equal for equal runs.
"""

import msgspec
import torch
from torch import Tensor

_FOR_AN_OPERATION, _FOR_AN_ACTIVATION, _FOR_A_WEIGHT_AND_ROW = 25e-6, 2e-9, 0.1e-9
_FOR_A_SPARSE_ENTRY = 50e-9
_FOR_A_ROUND = 3e-3
# For each dense weight, and for each entry of any worker's sparse gradient.
_FOR_GRADIENTS, _FOR_UPDATES = (16e-9, 30e-9), (4e-9, 20e-9)


class StepShape(msgspec.Struct, array_like=True):
    """What a worker's first step showed: its operations, the entries of their results, and its gradients.

    `tables` has the entries of each sparse gradient, and `weights` those of all dense ones.
    """

    operations: int
    activations: int
    rows: int
    weights: int
    tables: dict[str, int]
    is_on_cpu: bool

    def step_seconds(self, workers: int) -> float:
        """With the sparse gradients of this many workers. On a GPU, starting the operations is all that can be told."""
        arithmetic = self.activations * _FOR_AN_ACTIVATION + self.weights * self.rows * _FOR_A_WEIGHT_AND_ROW
        arithmetic += workers * sum(self.tables.values()) * _FOR_A_SPARSE_ENTRY
        return self.operations * _FOR_AN_OPERATION + self.is_on_cpu * arithmetic

    def round_seconds(self, workers: int, of_gradients: bool) -> float:
        dense, sparse = _FOR_GRADIENTS if of_gradients else _FOR_UPDATES
        return _FOR_A_ROUND + self.weights * dense + workers * sum(self.tables.values()) * sparse


def graph_size(loss: Tensor) -> tuple[int, int]:
    """The operations that made this loss, and the entries of their results."""
    seen, waiting, entries = set(), [loss.grad_fn], 0
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            results = getattr(node, "_input_metadata", ()) if node.next_functions else ()
            entries += sum(int(torch.Size(own.shape).numel()) for own in results if not own.is_nested_tensor)
    return len(seen), entries
