"""The reasons to end a reply that the engine does not know of: stop strings and repetition."""

from bisect import bisect_left
from collections import deque


class StopStrings:
    """Passes text on as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops = sorted(stops)
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> str:
        seen, text = len(self._held), self._held + text
        if may_stop:
            starts = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                end, start, self.found = min(matches)
                self._held = ""
                return text[: end if self._include_stop else start]
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        return self._held

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)


class RepetitionDetector:
    """Notices a reply that ends in `count` copies of a pattern whose length is among `sizes`."""

    def __init__(self, sizes: range, count: int) -> None:
        self._count = count
        self._recent: deque[int] = deque(maxlen=sizes.stop)
        self._runs = dict.fromkeys(sizes, 0)
        """For each size, how many tokens in a row have equalled the one that far back."""

    def feed(self, token: int) -> bool:
        self._recent.appendleft(token)
        for size, earlier in enumerate(self._recent):
            if size in self._runs:
                self._runs[size] = self._runs[size] + 1 if earlier == token else 0
        return any(run >= size * (self._count - 1) for size, run in self._runs.items())
