"""Writes what `paceline bench` needs to time structured output on random weights.

    python -m benchmarks.grammar_cost TOKENIZER_JSON FOLDER [VOCABULARY]
    paceline serve MODEL --load-format dummy --tokenizer FOLDER
    paceline bench --workload 2k:256 --extra-body "$(cat FOLDER/body.json)"

A byte-level tokenizer is filled up to the model's vocabulary with pairs of its own tokens.
"""

import json
import random
import sys
from pathlib import Path

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["rider", "mechanic", "coach"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}


def main(source: str, target: str, size: str = "262144") -> None:
    tokenizer, folder = json.loads(Path(source).read_text()), Path(target)
    vocabulary, generator = tokenizer["model"]["vocab"], random.Random(0)
    common = list(vocabulary)[len(tokenizer["added_tokens"]) : 4000]
    while len(vocabulary) < int(size):
        vocabulary.setdefault("".join(generator.choices(common, k=2)), len(vocabulary))
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokenizer["added_tokens"][0]["content"]}))
    schema = {"type": "array", "items": PERSON, "minItems": 200}
    (folder / "body.json").write_text(json.dumps({"structured_outputs": {"json": schema}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
