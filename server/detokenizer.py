"""Tokens into text, one at a time and at a constant cost each."""

import codecs
import re
from functools import cache

from tokenizers import Tokenizer

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)) - set(_PRINTABLE))
_FROM_BYTE_LEVEL = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}
"""Byte-level BPE spells the bytes that do not print with the characters from U+0100 on."""
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """The bytes of each token, for byte-level and SentencePiece vocabularies."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["aĠb"]) == "a b"
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.bytes_of = cache(self._bytes_of)

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="replace")

    def _bytes_of(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""  # a model's vocabulary is padded past its tokenizer's
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return piece.translate(_FROM_BYTE_LEVEL).encode("latin-1", errors="replace")
        byte = _FALLBACK_BYTE.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


class Detokenizer:
    """Holds back only the bytes of an unfinished character."""

    def __init__(self, vocabulary: Vocabulary, hidden_ids: frozenset[int] = frozenset()) -> None:
        self._bytes_of = vocabulary.bytes_of
        self._hidden_ids = hidden_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, token: int) -> str:
        return "" if token in self._hidden_ids else self._decoder.decode(self._bytes_of(token))

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)
