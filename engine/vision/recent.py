from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """The values last used, by digest, up to a total size."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()

    def get(self, digest: bytes) -> Value | None:
        if digest not in self._entries:
            return None
        self._entries.move_to_end(digest)
        return self._entries[digest][0]

    def add(self, digest: bytes, value: Value, size: int) -> None:
        if digest not in self._entries:
            self._entries[digest] = value, size
            self._room -= size
        while self._room < 0:
            _, (_, freed) = self._entries.popitem(last=False)
            self._room += freed
