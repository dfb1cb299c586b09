"""Reads `--config FILE`: a YAML mapping from flags' names to their values."""

import json
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import yaml

from paceline.server.flags.flag import UsageError
from paceline.server.flags.words import Assignment, Vocabulary

_NULL = "tag:yaml.org,2002:null"


def read_config_file(path: str, vocabulary: Vocabulary) -> Iterator[Assignment]:
    try:
        # Web pages indent with no-break spaces, which YAML takes for letters.
        text = Path(path).expanduser().read_bytes().replace("\u00a0".encode(), b" ")
        root = yaml.compose(BytesIO(text), yaml.SafeLoader)  # as a stream, so that no error quotes a line with a key
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"--config: cannot read {path}: {error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"--config: {path} must hold lines such as `max-model-len: 32768`.")
    for key, value in root.value:
        if value.tag == _NULL and value.value:  # a blank is an error: "api-key: #1" must not leave the server open
            continue
        try:
            name = _text(key).lstrip("-")
            if isinstance(value, yaml.MappingNode) and vocabulary.find(name)[0].shape != "json":
                raise UsageError(f"{name} takes no mapping.")
            yield from vocabulary.assign(name, _values(value))
        except (UsageError, yaml.YAMLError, TypeError, ValueError) as error:
            raise UsageError(f"{path}, line {key.start_mark.line + 1}: {error}") from error


def _values(node: yaml.Node) -> list[str]:
    return [_text(item) for item in node.value] if isinstance(node, yaml.SequenceNode) else [_text(node)]


def _text(node: yaml.Node) -> str:
    """A scalar stays as it was typed: YAML would make the key 0123 the number 83."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)
