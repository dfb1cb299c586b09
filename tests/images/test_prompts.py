"""Images land where each checkpoint's own template puts them."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from paceline.engine.config import EngineConfig
from paceline.engine.protocol import Image
from paceline.server.flags import read_launch
from paceline.server.flags.flag import UsageError
from paceline.server.images.reader import truncated
from paceline.server.prompts import ChatOptions, Prompter
from paceline.server.settings import ServerSettings
from tests.images.seeing import GEMMA_MARKERS, QWEN_MARKERS
from tests.images.stand_ins import image_part, write_tokenizer
from tests.prompts.toys import calling, result, said


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    "name", ["google--gemma-4-31B-it", "google--gemma-4-E2B-it", "Qwen--Qwen3.5-27B", "Qwen--Qwen3.8-27B"]
)
def test_as_the_shipped_template(checkpoints, tmp_path, name):
    family, markers = ("gemma4", GEMMA_MARKERS) if "gemma" in name else ("qwen3_5", QWEN_MARKERS)
    write_tokenizer(tmp_path, family, {marker: 400 + index for index, marker in enumerate(markers)})
    shutil.copy(checkpoints / name / "chat_template.jinja", tmp_path)
    prompter = Prompter(tmp_path, {"model_type": family}, ServerSettings(engine=EngineConfig(model="")))
    opening = [
        said("user", [text("Is this 1"), image_part("a"), image_part("b"), text("2 or\nthat? ")]),
        said("assistant", "Neither."),
        said("user", [image_part("c")]),
        calling(("shoot", {"zoom": 1}), ("shoot", {"zoom": 2}), content=""),
    ]
    results = [result(0, [text("Near:"), image_part("d"), text(" done")]), result(1, [image_part("e")])]

    chat = prompter.chat([*opening, *reversed(results)], ChatOptions(), max_images=5)
    assert [(link.url, link.number) for link in chat.links] == [("a", 1), ("b", 2), ("c", 3), ("d", 5), ("e", 4)]
    found = list(chat.token_ids)
    for link in reversed(chat.links):
        found[link.position : link.position] = [401] if family == "gemma4" else [400, 401, 402]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    expected = tokenizer.apply_chat_template([*opening, *results], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(found) == expected


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), max_size=4), st.integers(1, 40))
def test_truncation_keeps_images_whole(layout, keep):
    prompt, images = [], []
    for gap, tokens in layout:
        images.append(Image(start=len(prompt) + gap + 1, grid=(1, tokens), digest=b"", patches=b""))
        prompt += ["text"] * gap + ["("] + ["image"] * tokens + [")"]
    kept, left = truncated([*prompt, "text"], images, keep)
    assert min(keep, len(prompt) + 1) - 5 <= len(kept) <= keep
    assert kept.count("(") == kept.count(")") == len(left)
    covered = [index for image in left for index in range(image.start, image.end)]
    assert covered == [index for index, token in enumerate(kept) if token == "image"]


@pytest.mark.parametrize(
    ("words", "count", "text_only"),
    [
        ([], 999, False),
        (["--limit-mm-per-prompt", '{"image": 4, "audio": 0}'], 4, False),
        (["--limit-mm-per-prompt", '{"image": {"count": 2, "width": 512}}'], 2, False),
        (["--limit-mm-per-prompt.image", "0"], 0, True),
        (["--language-model-only"], 999, True),
        (["--skip-tokenizer-init"], 999, True),
    ],
)
def test_flags(words, count, text_only):
    settings, notices, _ = read_launch(words, {})
    assert (settings.max_images, settings.engine.language_model_only, notices) == (count, text_only, [])


@pytest.mark.parametrize(
    "words", ["--limit-mm-per-prompt.images 1", "--limit-mm-per-prompt.image -1", "--allowed-media-networks inner"]
)
def test_bad_flags(words):
    with pytest.raises(UsageError, match=words.split()[0].partition(".")[0]):
        read_launch(words.split(), {})
