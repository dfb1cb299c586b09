"""What the API process reads from a checkpoint: its tokenizer, its stop ids and its sampling defaults."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tokenizers import Tokenizer

from paceline.engine.errors import StartupError
from paceline.engine.hub import fetch, read_config
from paceline.server.bodies import explain
from paceline.server.detokenizer import Vocabulary
from paceline.server.errors import RequestError
from paceline.server.sampling import SamplingDefaults
from paceline.server.settings import ServerSettings


class TextCodec:
    def __init__(self, settings: ServerSettings, folder: Path, config: dict[str, Any]) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.vocabulary = Vocabulary(self._tokenizer)
        self.stop_ids: list[int] = []

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class ServedModel:
    def __init__(self, settings: ServerSettings) -> None:
        engine = settings.engine
        folder = fetch(engine.model, engine.revision)
        config = read_config(folder, engine.hf_overrides)
        self.codec = None if settings.skip_tokenizer_init else TextCodec(settings, folder, config)

        own = _read_generation_config(folder)
        chosen = {"auto": own, "vllm": {}}.get(settings.generation_config)
        if chosen is None:
            chosen = _read_generation_config(fetch(settings.generation_config))
        chosen = chosen | settings.override_generation_config
        try:
            self.defaults = SamplingDefaults.model_validate(chosen)
        except ValidationError as error:
            raise StartupError(f"In the generation config, {explain(error.errors(), chosen)}") from error

        # No one file lists them all: Gemma 4 ends a tool call with an id that only generation_config.json has.
        self.stop_ids = set(self.codec.stop_ids if self.codec else [])
        for source in (config, config.get("text_config") or {}, own, chosen):
            ids = source.get("eos_token_id")
            self.stop_ids.update([ids] if isinstance(ids, int) else ids or [])

    def require_codec(self, param: str | None) -> TextCodec:
        if self.codec is None:
            raise RequestError(
                "This needs a tokenizer, and the server runs with --skip-tokenizer-init. "
                "Send token ids to /v1/completions, with return_token_ids.",
                param,
            )
        return self.codec


def _read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
