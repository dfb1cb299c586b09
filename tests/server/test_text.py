"""Detokenizing and stopping, against the tokenizers library and plain definitions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from paceline.engine.hub import fetch
from paceline.server.detokenizer import Detokenizer, Vocabulary
from paceline.server.stopping import RepetitionDetector, StopStrings
from tests.server.scripted import SMOLLM


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer.from_file(str(fetch(SMOLLM) / "tokenizer.json"))


def sentencepiece():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "▁a", "é", "Ġ"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def detokenize(tokenizer, tokens):
    detokenizer = Detokenizer(Vocabulary(tokenizer))
    return "".join(map(detokenizer.feed, tokens)) + detokenizer.finish()


@given(st.lists(st.integers(0, 300) | st.integers(0, 49200)))
def test_any_byte_level_tokens_decode_as_the_library_does(byte_level, tokens):
    assert detokenize(byte_level, tokens) == byte_level.decode(tokens, skip_special_tokens=False)


@given(st.text() | st.text(" aéĠ🚴"))
def test_sentencepiece_text_decodes_as_the_library_does(text):
    tokenizer = sentencepiece()
    tokens = tokenizer.encode(text).ids
    assert detokenize(tokenizer, tokens) == tokenizer.decode(tokens)


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_to_complete(chunks, stops):
    text, matcher, passed = "".join(chunks), StopStrings(stops, include_stop=False), ""
    for chunk in chunks:
        passed += "" if matcher.found else matcher.feed(chunk)
    ends = (text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    stopped = next(ends, None)
    expected = text if stopped is None else min((stopped.removesuffix(stop) for stop in stops), key=len)
    assert passed + matcher.finish() == expected


def test_only_a_possible_stop_is_held_back():
    matcher = StopStrings(["STOP here"], include_stop=False)
    assert [matcher.feed(text) for text in ("go ST", "OP", " now")] == ["go ", "", "STOP now"]


@given(st.lists(st.integers(0, 1), max_size=30), st.integers(2, 4))
def test_repetition_is_a_tail_of_copies(tokens, count):
    detector = RepetitionDetector(range(2, 5), count)
    for end, token in enumerate(tokens, 1):
        seen = tokens[:end]
        assert detector.feed(token) == any(seen[-size * count :] == seen[-size:] * count for size in range(2, 5))
