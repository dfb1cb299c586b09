"""Cases written after public bug reports. Their expected values are model-labelled."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from paceline.server.parse_command import Case, parse

LINES = Path(__file__).with_name("cases.jsonl").read_bytes()
CASES = [json.loads(line) for line in LINES.splitlines()]


def comparable(result):
    texts = [(result[field] or "").strip() for field in ("reasoning", "content")]
    return texts, json.dumps(result["tool_calls"], sort_keys=True)  # as JSON, true is not 1


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case_whole_and_in_chunks(case):
    whole = parse(msgspec.convert(case, Case))
    assert comparable(whole) == comparable(case["expect"])
    for size in range(1, 25):
        assert parse(msgspec.convert(case, Case), size) == whole


def run_command(stdin, *flags):
    command = [sys.executable, "-m", "paceline", "parse", *flags]
    done = subprocess.run(command, input=stdin, capture_output=True, check=False)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()], done.stderr.decode()


def test_command_reads_a_file_saved_on_windows():
    status, results, _ = run_command(b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n"), "--chunk", "3")
    assert status == 0
    assert [comparable(result) for result in results] == [comparable(case["expect"]) for case in CASES]


def test_command_names_bad_lines_and_goes_on():
    status, results, errors = run_command(b'{"output": \n{"output": "", "tool_parser": "llama"}\n{"output": "hi"}\n')
    assert status == 1
    assert results[2]["content"] == "hi"
    assert "Line 1" in errors
    assert "Line 2: `tool_parser` must be one of gemma4" in errors
