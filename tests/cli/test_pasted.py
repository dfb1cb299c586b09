"""Commands damaged by web pages and editors, then split by a real shell, mean what their author meant."""

import json
import string
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.server.flags import loose_json, read_launch
from paceline.server.flags.flag import UsageError
from paceline.server.flags.foreign import foreign_flags
from paceline.server.flags.table import SECTIONS

names = st.text(string.ascii_lowercase + "_", min_size=1, max_size=6)
scalars = st.none() | st.booleans() | st.integers(-9, 10**6) | st.floats(-4, 4) | names.map("Org/gemma-4.{}".format)
flat = st.dictionaries(names, scalars, max_size=4)
nested = st.dictionaries(names, scalars | st.lists(scalars, max_size=3) | flat, max_size=4)
anything = st.recursive(
    st.text() | scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)


def bash(command):
    script = f"set -f; printf '%s\\0' {command}"
    return subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]


def read(words):
    return read_launch(words, {}).settings


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def curled(text):
    return "".join(part + "“”"[i % 2] for i, part in enumerate(text.split('"')))[:-1]


DAMAGE = {
    "none": lambda value: f"'{compact(value)}'",
    "no outer quotes": json.dumps,
    "double outer quotes": lambda value: f'"{compact(value)}"',
    "escaped twice": lambda value: f"'{json.dumps(json.dumps(value))[1:-1]}'",
    "curly inside": lambda value: f"'{curled(json.dumps(value))}'",
    "curly throughout": lambda value: f"‘{curled(json.dumps(value))}’",
    "python": lambda value: f'"{value!r}"',
    "indented": lambda value: f"'{json.dumps(value, indent=2)}'",
}
BRACE_EXPANDED = {"bare": compact, "curly": lambda value: f"‘{curled(compact(value))}’"}


@pytest.mark.parametrize(("damage", "values"), [(DAMAGE, nested), (BRACE_EXPANDED, flat)])
@given(st.data())
def test_json_survives(damage, values, data):
    value, how, joint = data.draw(st.tuples(values, st.sampled_from(list(damage)), st.sampled_from(" =")))
    engine = read(bash(f"--hf-overrides{joint}{damage[how](value)} model --port 1")).engine
    assert (engine.hf_overrides, engine.model) == (value, "model")


@given(nested, st.sampled_from(list(BRACE_EXPANDED)))
def test_nested_json_that_bash_expanded_is_right_or_refused(value, how):
    with suppress(UsageError):
        engine = read(bash(f"model --hf-overrides {BRACE_EXPANDED[how](value)}")).engine
        assert engine.hf_overrides == value


@given(st.dictionaries(st.text(), anything), st.booleans())
def test_valid_json_is_never_changed(value, ensure_ascii):
    text = json.dumps(value, ensure_ascii=ensure_ascii)
    assert read(["--hf-overrides", text]).engine.hf_overrides == value
    assert read([f"--hf-overrides={text}"]).engine.hf_overrides == value


PARTS = [
    ("max-model-len", "-1"),
    ("gpu-memory-utilization", "0.5"),
    ("served-model-name", "my model"),
    ("no-enable-prefix-caching", None),
    ("tp", "1"),
    ("api-key", "sk-a_b"),
]


@settings(max_examples=60)
@given(st.data())
def test_flags_survive(data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    clean, pasted = ["org/model"], pick("org/model", "“org/model”", "\u200borg/model")
    for name, value in data.draw(st.permutations(PARTS)):
        clean += [f"--{name}", value] if value else [f"--{name}"]
        pasted += pick(" ", " \\\n  ", " \\ ", " \\  ", "\u00a0", " \u00a0 ", " \\\r ")
        pasted += pick("--", "–", "—", "–-", "-") + name.replace("-", pick("-", "_", "\u2011"))
        if value:
            value = pick("-1", "–1", "−1") if value == "-1" else value
            pasted += pick(" ", "=", "\u00a0") + pick("'{}'", "“{}”", "‘{}’", "”{}”").format(value)
    assert read(bash(pasted + pick("", "\r"))) == read(clean)


def test_a_flag_and_its_value_in_one_word_as_compose_files_give_them():
    words = ["--port 9", "--served-model-name a b", '--hf-overrides {"a": "b c"}']
    assert read(words) == read(["--port", "9", "--served-model-name", "a", "b", "--hf-overrides", '{"a": "b c"}'])


def test_an_inline_template_is_kept_whole():
    template = " {{ bos }}\u00a0“{{ messages }}”\u200b\n"
    assert read(["--chat-template", template]).chat_template == template


@pytest.mark.parametrize("text", ["{a:1", "{a 1}", "{a:1 b:2}", '{"a":1}}', '{"a":"b}', "{a:}", "[" * 10**5])
def test_broken_json_is_not_guessed(text):
    with pytest.raises(ValueError, match="JSON"):
        loose_json.loads(text)


SPELLINGS = [name for flags in (*SECTIONS.values(), foreign_flags()) for flag in flags for name in flag.names]
scraps = st.lists(st.sampled_from([*"{}[]:,'\"“”‘’\\ =.-–\u00a0", "a", "1", "k", "method", "null"]), max_size=9).map(
    "".join
)
json_flags = st.sampled_from(["-sc", "-sc.model", "--hf-overrides", "--hf-overrides.a.b", "--api-key"])


@settings(max_examples=1000)
@given(st.lists(st.tuples(st.sampled_from(SPELLINGS) | json_flags | scraps, scraps | nested.map(compact)), max_size=2))
def test_any_words_are_read_or_refused_cleanly(pairs):
    with suppress(UsageError):
        read([word for pair in pairs for word in pair])
