"""Checkpoint folders with small tokenizers that have each family's markers, flagged as the real ones are."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from paceline.engine.config import EngineConfig
from paceline.server.prompts import Prompter
from paceline.server.settings import ServerSettings

CORPUS = Path(__file__).parents[1].joinpath("parsers", "cases.jsonl")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GEMMA = ["<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>']
GEMMA += [tag for name in ("tool", "tool_call", "tool_response") for tag in (f"<|{name}>", f"<{name}|>")]
QWEN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
DEEPSEEK = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"]
FAMILIES = {
    # model_type: special tokens (EOS first, then any BOS), and added tokens that are not special
    "gemma4": (GEMMA, ["<td>"]),
    "qwen3": (["<|im_end|>", "<|im_start|>"], QWEN),
    "deepseek_v32": (["<｜end▁of▁sentence｜>", "<｜begin▁of▁sentence｜>"], DEEPSEEK),
    "llama": (["<|im_end|>", "<|im_start|>"], []),
}


def _trained(family, markers):
    texts = [json.loads(line)["output"] for line in CORPUS.read_bytes().splitlines()]
    for marker in markers:
        texts = [piece for text in texts for piece in text.split(marker)]
    tokenizer = Tokenizer(models.BPE(byte_fallback=family == "gemma4"))
    if family == "gemma4":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=fallback, max_token_length=6, show_progress=False)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))


def write_toy(folder, family, template=None):
    special, plain = FAMILIES[family]
    tokenizer = _trained(family, special + plain)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(text, normalized=family == "deepseek_v32") for text in plain])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"eos_token": special[0]} | ({"bos_token": special[1]} if family in ("gemma4", "deepseek_v32") else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(names | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


class Toy:
    def __init__(self, folder, family, template=None, **settings):
        self.folder = write_toy(folder, family, template)
        settings = ServerSettings(engine=EngineConfig(model=str(folder)), **settings)
        self.prompter = Prompter(folder, {"model_type": family}, settings)

    def text(self, token_ids):
        return self.prompter.tokenizer.decode(token_ids, skip_special_tokens=False)


def tool(name, parameters, **extra):
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters, **extra}}


def calling(*calls, content=None, **extra):
    tool_calls = [
        {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls, **extra}


def result(index, content):
    return {"role": "tool", "tool_call_id": f"c{index}", "content": content}


def said(role, content, **extra):
    return {"role": role, "content": content, **extra}
