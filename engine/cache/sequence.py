"""The pages that one sequence holds in each group, and its prefixes' hash chain."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from paceline.engine.cache.pages import Group, Page, PagePool
from paceline.kernels.limits import PAGE_TOKENS


class TableEntry(NamedTuple):
    group: int
    place: int
    row: int


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_needed(group: Group, position: int) -> int:
    """The first page that a token at `position`, or a later one, can look at."""
    return 0 if group.window is None else max(position - group.window, 0) // PAGE_TOKENS


def most_pages(groups: Sequence[Group], length: int, step: int) -> list[int]:
    """What a sequence holds at the worst moment of growing to `length`, at most `step` tokens at a time."""
    return [
        pages_for(length if group.window is None else min(length, group.window + step + PAGE_TOKENS))
        for group in groups
    ]


class PrefixKeys:
    """Key i names the first i + 1 pages of tokens. The hash is one that nobody can forge a collision for."""

    def __init__(self, tokens: list[int], salt: str) -> None:
        self._tokens = tokens
        self._chain = [hashlib.sha256(salt.encode()).digest()]

    def __getitem__(self, page: int) -> bytes:
        for missing in range(len(self._chain) - 1, page + 1):
            tokens = array("i", self._tokens[missing * PAGE_TOKENS : (missing + 1) * PAGE_TOKENS])
            self._chain.append(hashlib.sha256(self._chain[-1] + tokens.tobytes()).digest())
        return self._chain[page + 1]


class SequencePages:
    def __init__(self, pool: PagePool, keys: PrefixKeys | None) -> None:
        """Without `keys`, nothing is reused or published."""
        self._pool = pool
        self._keys = keys
        self._pages: list[dict[int, Page]] = [{} for _ in pool.groups]
        self._reserved = [0] * len(pool.groups)
        self._published = 0
        self._junctions: list[int] = []
        self.new_entries: list[TableEntry] = []

    def resume(self, limit: int) -> int:
        """Holds the longest cached prefix of at most `limit` tokens that every group can resume from."""
        groups, keys = self._pool.groups, self._keys
        if keys is None:
            return 0
        hit, junction = 0, 0
        unbroken_since = [0] * len(groups)
        for place in range(limit // PAGE_TOKENS):
            for index in range(len(groups)):
                if self._pool.find(index, keys[place]) is None:
                    unbroken_since[index] = place + 1
            gaps = [
                group
                for group, since in zip(groups, unbroken_since, strict=True)
                if since > first_needed(group, (place + 1) * PAGE_TOKENS)
            ]
            if any(group.window is None for group in gaps):
                break
            hit, junction = hit if gaps else place + 1, place + 1
        for index, group in enumerate(groups):
            for place in range(first_needed(group, hit * PAGE_TOKENS), hit):
                page = self._pool.find(index, keys[place])
                assert page is not None
                self._pool.hold(page)
                page.reused = True
                self._add(place, page)
        self._reserved, self._published = [hit] * len(groups), hit
        self._junctions = [junction * PAGE_TOKENS, limit]
        return hit * PAGE_TOKENS

    def fits(self, length: int, step: int) -> bool:
        """Whether the pool could now give what growing to `length` takes."""
        wanted = most_pages(self._pool.groups, length, step)
        return self._pool.has_room([max(most - len(held), 0) for most, held in zip(wanted, self._pages, strict=True)])

    def reserve(self, end: int) -> bool:
        """Gets pages for every token before `end`."""
        needed = pages_for(end)
        if needed <= min(self._reserved):
            return True
        if not self._pool.has_room([max(needed - reserved, 0) for reserved in self._reserved]):
            return False
        for index, reserved in enumerate(self._reserved):
            for place in range(reserved, needed):
                if (page := self._pool.allocate(index)) is None:
                    return False
                self._add(place, page)
                self._reserved[index] = place + 1
        return True

    def publish(self, final: int) -> None:
        """Offers for reuse the first `final` tokens, whose cache rows no launched step will change."""
        if self._keys is not None:
            for place in range(self._published, final // PAGE_TOKENS):
                for pages in self._pages:
                    self._pool.publish(pages[place], self._keys[place])
                self._published = place + 1

    def trim(self, position: int) -> None:
        """Lets go of what no token from `position` on can see.

        A later prompt most likely branches off where this one ended, or where it left a known prefix. Windows
        anywhere else are evicted first, or one long prompt would flush the whole cache.
        """
        for group, pages in zip(self._pool.groups, self._pages, strict=True):
            first = first_needed(group, position)
            while pages and (place := next(iter(pages))) < first:
                useful = any(first_needed(group, at - PAGE_TOKENS) <= place < pages_for(at) for at in self._junctions)
                self._pool.release(pages.pop(place), evict_first=not useful)

    def release(self) -> None:
        """Last pages first, so that the most widely shared are evicted last."""
        for pages in self._pages:
            while pages:
                self._pool.release(pages.popitem()[1])

    def forget(self) -> None:
        """Takes this sequence's prefixes out of the cache."""
        if self._keys is not None:
            for index in range(len(self._pages)):
                for place in range(self._published):
                    if page := self._pool.find(index, self._keys[place]):
                        self._pool.forget(page)

    def _add(self, place: int, page: Page) -> None:
        self._pages[page.group][place] = page
        self.new_entries.append(TableEntry(page.group, place, page.row))
