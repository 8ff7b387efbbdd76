"""Moves examples from workers that have fallen behind to those that are ahead, so that all end an epoch together.

It keeps the workers' backlogs level, so examples move at a steady trickle and only as far as need has shown. For the
last rounds of an epoch it levels the time that each backlog will take.
"""

import logging
from collections import Counter
from collections.abc import Mapping

from sharedtraining.coordination.group import Member, WorkerGroup
from sharedtraining.coordination.messages import Message
from sharedtraining.metrics.stats import TrainingStats
from sharedtraining.training.coordinator.position import DataPosition
from sharedtraining.training.messages import Lend, Loan

log = logging.getLogger("sharedtraining")

_LAST_ROUNDS = 8
# Backlogs may differ by this share of their size. Chance differences, such as stalls, mostly even out by themselves.
_SLACK = 0.1
_ROUNDS_IN_A_LOAN, _MOST_LOANS_HELD = 4, 3


class Lending:
    """Serves one launch. It `is_possible` until a worker finds that its rows cannot be sent."""

    def __init__(self, group: WorkerGroup, position: DataPosition, stats: TrainingStats):
        self._group, self._position, self._stats, self.is_possible = group, position, stats, True
        self._asked: dict[int, tuple[Member, int]] = {}  # By borrower: the lender, and the parts.
        self._examples: Counter[int] = Counter()
        group.interrupt = self._take

    def level(self, rates: Mapping[int, float]) -> None:
        """Ask for the loans that are due. `rates` has the parts that each active worker takes in a round."""
        active, backlog = self._group.active, self._position.backlog
        self._pass_on()
        self._asked = {to: own for to, own in self._asked.items() if active.get(own[0].worker) is own[0]}
        left, spare = ({worker: amount(worker) for worker in active} for amount in (backlog.left, backlog.own_left))
        for borrower, (member, parts) in self._asked.items():
            for amounts in (left, spare):
                amounts[member.worker] -= parts
            left |= {borrower: left[borrower] + parts} if borrower in left else {}
        if not self.is_possible or len(left) < 2:
            return
        rounds = min(_LAST_ROUNDS, sum(left.values()) / sum(rates.values()))
        excess = {worker: own - rounds * rates[worker] for worker, own in left.items()}
        slack = _SLACK * sum(excess.values()) / len(excess)
        for borrower in sorted(excess.keys() - self._asked.keys(), key=excess.__getitem__):
            lender = max(excess, key=lambda worker: (spare[worker] > rates[worker], excess[worker]))
            if (gap := excess[lender] - excess[borrower]) <= max(slack, 1.5 * rates[lender]):
                break
            parts = int(min(gap / 2, _ROUNDS_IN_A_LOAN * rates[borrower], spare[lender] - rates[lender]))
            if parts > 0 and len(backlog.loans[borrower]) < _MOST_LOANS_HELD:
                self._asked[borrower] = active[lender], parts
                self._group.send([active[lender]], Lend(self._position.epoch_number, borrower, parts))
                excess[lender], excess[borrower] = excess[lender] - parts, excess[borrower] + parts
                spare[lender] -= parts

    def note_loans(self) -> None:
        """Put what each worker has lent since the last call into the events."""
        for worker, examples in sorted(self._examples.items()):
            self._stats.note("lent", worker, f"{examples:,} examples to workers that were ahead")
        self._examples.clear()

    def _take(self, member: Member, loan: Message) -> bool:
        if not isinstance(loan, Loan):
            return False
        self._asked.pop(loan.borrower, None)
        if loan.refusal and self.is_possible:
            self.is_possible = False
            log.warning("Fast workers cannot take over a slow one's examples, as %s", loan.refusal)
        if loan.left:
            self._examples[member.worker] += int(loan.offsets[-1])
            self._position.backlog.add(loan)
            self._pass_on()
        return True

    def _pass_on(self) -> None:
        active, backlog = self._group.active, self._position.backlog
        while active and backlog.unclaimed:
            loan = backlog.unclaimed.pop()
            borrower = loan.borrower if loan.borrower in active else min(active, key=backlog.left)
            backlog.loans[borrower].append(loan)
            self._group.send([active[borrower]], loan)
