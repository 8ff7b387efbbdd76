"""What is left of the present assignment, and who holds it. All is counted in parts of a step (see `data.order`)."""

from collections import deque
from collections.abc import Collection

from sharedtraining.data.order import PARTS
from sharedtraining.training.messages import Loan, WorkerStats
from sharedtraining.training.state import Assignment


class Backlog:
    """Keeps the assignment's record of used examples up to date.

    A loan stays here, with its rows, until its borrower has trained on it. So neither side's death loses any.

    Attributes:
        done: By worker, the parts that it has trained at the front of its own order.
        lent: The parts that it has given up at the back, and `loans` those that it has borrowed, in order.
        unclaimed: The loans that have no borrower at present.
    """

    def __init__(self, assignment: Assignment):
        self._assignment, self.done = assignment, [steps * PARTS for steps in assignment.steps_done]
        self.lent, self.loans = [0] * len(self.done), [deque[Loan]() for _ in self.done]
        self.unclaimed: list[Loan] = []
        self.total_done = sum(self.done)

    @property
    def is_empty(self) -> bool:
        return self.total_done >= self._assignment.steps * PARTS * len(self.done)

    def end(self, worker: int) -> int:
        """Where the parts end that it has not lent."""
        return self._assignment.steps * PARTS - self.lent[worker]

    def own_left(self, worker: int) -> int:
        return self.end(worker) - self.done[worker]

    def left(self, worker: int) -> int:
        """The parts that it holds, its own and borrowed."""
        return self.own_left(worker) + sum(loan.left for loan in self.loans[worker])

    def record(self, stats: WorkerStats) -> None:
        assignment, worker = self._assignment, stats.worker
        if not stats.parts:
            return
        self.total_done += stats.parts
        self.done[worker], assignment.steps_done[worker] = stats.done, stats.done // PARTS
        assignment.cursors[worker] = max(assignment.cursors[worker], stats.cursor)
        assignment.is_even &= not (stats.borrowed or stats.done % PARTS)
        borrowed = stats.borrowed
        while borrowed:
            loan = self.loans[worker][0]
            size = min(borrowed, loan.left)
            self._mark_used(loan.lender, loan.cursors[loan.used], loan.cursors[loan.used + size])
            loan.used, borrowed = loan.used + size, borrowed - size
            if not loan.left:
                self.loans[worker].popleft()

    def add(self, loan: Loan) -> None:
        """Take in what a lender has given up."""
        self.lent[loan.lender] += loan.left
        self.unclaimed.append(loan)

    def has_lost_borrowers(self, present: Collection[int]) -> bool:
        return any(own and worker not in present for worker, own in enumerate(self.loans))

    def reclaim(self, present: Collection[int]) -> None:
        """Take back what is left of the loans to all other workers. None of their work may still be on its way."""
        for worker in set(range(len(self.loans))) - set(present):
            self.unclaimed += self.loans[worker]
            self.loans[worker].clear()

    def _mark_used(self, lender: int, low: int, high: int) -> None:
        """Joins the range with those that it touches, so that there are few."""
        if low < high:
            ranges = self._assignment.ranges
            touching = [own for own in ranges if own[0] == lender and own[1] <= high and low <= own[2]]
            joined = lender, min([low, *(own[1] for own in touching)]), max([high, *(own[2] for own in touching)])
            ranges[:] = [*(own for own in ranges if own not in touching), joined]
