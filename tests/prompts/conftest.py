from functools import cache

import pytest

from tests.prompts.toys import CHATML, Toy

SHIPPED = {
    "gemma-31b": ("gemma4", "google--gemma-4-31B-it"),
    "gemma-e2b": ("gemma4", "google--gemma-4-E2B-it"),
    "qwen3": ("qwen3", "Qwen--Qwen3-8B"),
    "qwen3.5": ("qwen3", "Qwen--Qwen3.5-27B"),
    "qwen3.8": ("qwen3", "Qwen--Qwen3.8-27B"),
}
BUILT = {
    "gemma": ("gemma4", None, {}),
    "deepseek": ("deepseek_v32", None, {}),
    "plain": ("llama", CHATML, {}),
    "hermes": ("qwen3", CHATML, {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}),
    "xml": ("qwen3", CHATML, {"tool_call_parser": "qwen3_xml", "reasoning_parser": "qwen3"}),
    # Flags that name markers for which the tokenizer has no tokens.
    "spelt-hermes": ("llama", CHATML, {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}),
    "spelt-gemma": ("llama", CHATML, {"tool_call_parser": "gemma4", "reasoning_parser": "gemma4"}),
}


@pytest.fixture(scope="session")
def toys(request, tmp_path_factory):
    @cache
    def build(name):
        if name in BUILT:
            family, template, settings = BUILT[name]
            return Toy(tmp_path_factory.mktemp(name), family, template, **settings)
        family, checkpoint = SHIPPED[name]
        template = request.getfixturevalue("checkpoints") / checkpoint / "chat_template.jinja"
        return Toy(tmp_path_factory.mktemp(name), family, template.read_text(encoding="utf-8"))

    return build


@pytest.fixture(scope="session")
def toy(request, toys):
    return toys(request.param)
