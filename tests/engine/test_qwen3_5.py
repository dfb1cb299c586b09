"""Qwen3.5 equals transformers in float32, wherever its recurrent state comes from."""

import pytest

from tests import tiny
from tests.engine.harness import Harness, assert_greedy_as, prompts


@pytest.mark.parametrize("name, options", [("qwen3_5", {"wrapped": True}), ("qwen3_5_moe", {}), ("qwen3_5", {})])
def test_config_variants(name, options):
    folder = tiny.checkpoint(name, **options)
    (prompt,) = prompts(200)
    assert_greedy_as(tiny.reference_model(folder), prompt, *Harness(folder).generate(prompt))
