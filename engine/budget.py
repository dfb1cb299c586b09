"""Chooses how many rows each verify round gets, from measured step times and what drafts have lately won."""

import bisect
import itertools
from collections.abc import Sequence

from paceline.engine.request import Request

ROUND_COUNTS = (1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64, 80, 96, 128, 160, 192, 256)
"""A step's rounds are padded to one of these, so that few graphs serve every load."""
WORTHWHILE_ROWS = 256
"""Past this many rows in a step, arithmetic is the limit and drafts cost more than they win."""
MOST_ROWS = 1024
PROBE_SHARE = 0.005
"""The share of time that may go to trying a wider round than seems best."""
FORGETTING = 0.1
PROMISING_MATCH = 4


class NodeBudget:
    def __init__(self, widths: Sequence[int], max_rounds: int, has_drafter: bool = True) -> None:
        """`widths` rise from 1, unless there is just one, which is then used whatever the load.

        A drafter's worth shows only when it is tried. Lookup's shows in the length of its matches, at no cost.
        """
        self._widths = list(widths)
        self.max_rounds = min(max_rounds, MOST_ROWS // widths[0])
        self.counts = [count for count in ROUND_COUNTS if count < self.max_rounds] + [self.max_rounds]
        self._seconds: dict[tuple[int, int], float] = {}
        self._usual_gains = {width: has_drafter * 0.5 / rank for rank, width in enumerate(widths[1:], 1)}
        self._samples = dict.fromkeys(widths, 4)
        self._probe_share = has_drafter * PROBE_SHARE
        self._probe_credit = 0.0

    def padded(self, rounds: int) -> int:
        return self.counts[bisect.bisect_left(self.counts, rounds)] if rounds else 0

    def allows(self, rounds: int, width: int) -> bool:
        return width <= self._widths[0] or self.padded(rounds) * width <= WORTHWHILE_ROWS

    def shapes(self) -> list[tuple[int, int]]:
        return [(count, width) for count in self.counts for width in self._widths if self.allows(count, width)]

    def choose(self, requests: Sequence[Request], rounds: int) -> int:
        widths = [width for width in self._widths if self.allows(rounds, width)]
        if len(widths) == 1:
            return widths[0]
        tokens = float(rounds)
        rates: list[float] = []
        for width in widths:
            usual = self._usual_gains.get(width, 0.0)
            gain = sum(request.gains.get(width, usual) for request in requests)
            tokens += gain
            if (seconds := self._seconds.get((self.padded(rounds), width))) is None:
                if not rates or gain > FORGETTING * rounds:  # worth a step to learn its time
                    return width
                break
            rates.append(tokens / seconds)
        best = rates.index(max(rates))
        # A round tells nothing about wider ones, so those are tried as often as their expected loss allows.
        self._probe_credit = min(self._probe_credit + self._probe_share, 1.0)
        if best + 1 < len(rates) and self._probe_credit > (loss := 1 - rates[best + 1] / rates[best]):
            self._probe_credit -= loss
            return widths[best + 1]
        return widths[best]

    def record_time(self, rounds: int, width: int, seconds: float) -> None:
        shape = self.padded(rounds), width
        known = self._seconds.setdefault(shape, seconds)
        # Longer contexts and a busy device slow every width alike, so the others move with this one.
        drift = 1 + FORGETTING * (min(seconds / known, 2.0) - 1)
        for other in self._widths:
            if (shape[0], other) in self._seconds:
                self._seconds[shape[0], other] *= drift if other == width else 1 + (drift - 1) * 0.8

    def record_round(self, request: Request, width: int, path: Sequence[int], matched: int) -> None:
        """A tree's first nodes are the narrower tree, so one round scores every width up to its own."""
        for narrower, wider in itertools.pairwise(self._widths):
            usual = self._usual_gains[wider]
            gain = request.gains.get(wider, usual)
            if wider <= width:
                won = sum(narrower <= node < wider for node in path)
                request.gains[wider] = gain + FORGETTING * (won - gain)
                if self._probe_share:
                    self._samples[wider] = min(self._samples[wider] + 1, 100)
                    self._usual_gains[wider] += (won - usual) / self._samples[wider]
            elif narrower == width > 1 and path[-1] == width - 1 and matched >= PROMISING_MATCH:  # a copy was cut short
                request.gains[wider] = gain + 3 * FORGETTING * (len(path) - gain)
            elif narrower == width == 1 and matched >= PROMISING_MATCH:
                request.gains[wider] = gain + FORGETTING * (matched / PROMISING_MATCH - gain)
            else:  # a run of bad luck must not shut a width out for good
                request.gains[wider] = gain + FORGETTING / 2 * (usual - gain)
