"""Text into tokens, with a way to keep a marker that someone typed from becoming its special token."""

import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from paceline.engine.errors import StartupError

SPLITTER = f"{secrets.randbits(96):029}"
"""Put inside a marker, it hides the marker from the template and from the search for added tokens. The normalizer,
which runs next, takes it out again. Digits come through every template filter unchanged."""
_TAG = re.compile(r"<[^<>\s]+>")


class PromptTokenizer:
    def __init__(self, folder: Path, *, needs_bos: bool) -> None:
        from transformers import AutoTokenizer  # slow to import

        if not (folder / "tokenizer.json").exists():
            raise StartupError(f"{folder} has no tokenizer.json. Use --tokenizer, or --skip-tokenizer-init.")
        try:
            loaded: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"Cannot load the tokenizer in {folder}: {error}") from error
        self.backend: Tokenizer = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.named_tokens: dict[str, str] = dict(loaded.special_tokens_map)
        self.templates: str | dict[str, str] | None = loaded.chat_template
        self.eos_id: int | None = loaded.eos_token_id
        self._bos_id: int | None = loaded.bos_token_id
        self._needs_bos = needs_bos
        self.added = {token.content: id for id, token in self.backend.get_added_tokens_decoder().items()}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if add_special_tokens and self._bos_id is not None:
            if ids[:2] == [self._bos_id] * 2 and not text.startswith(self.named_tokens["bos_token"] * 2):
                return ids[1:]
            if self._needs_bos and ids[:1] != [self._bos_id]:
                return [self._bos_id, *ids]
        return ids


class Markers:
    """The strings that give a prompt its structure."""

    def __init__(self, tokenizer: PromptTokenizer, template: str, extra: Iterable[str]) -> None:
        """Added tokens count if they are special, look it, or are in `template`. Others, such as `<td>`, are text."""
        backend = tokenizer.backend
        tokens = [
            token
            for token in backend.get_added_tokens_decoder().values()
            if len(token.content.strip()) > 1
            and (token.special or token.content in template or token.content.startswith(("<|", "<｜")))
        ]
        self._all = {token.content for token in tokens} | set(extra)
        odd = sorted((marker for marker in self._all if not _TAG.fullmatch(marker)), key=len, reverse=True)
        self._odd = re.compile("|".join(map(re.escape, odd)) or "(?!)")

        late = [token for token in tokens if token.normalized]  # these would be sought after the splitter is gone
        backend.add_tokens([AddedToken(token.content, special=token.special, normalized=False) for token in late])
        steps = [normalizers.Replace(SPLITTER, ""), *([backend.normalizer] if backend.normalizer else [])]
        backend.normalizer = normalizers.Sequence(steps)

    def hide(self, text: str, keep: tuple[str, ...] = ()) -> str:
        def split(match: re.Match[str]) -> str:
            marker = match[0]
            return marker[0] + SPLITTER + marker[1:] if marker in self._all and marker not in keep else marker

        text = self._odd.sub(split, _TAG.sub(split, text))
        before, bracket, rest = text.rpartition("<")
        # A template may join this text to the next, which could hold the rest of a marker.
        return before + bracket + SPLITTER + rest if bracket and ">" not in rest else text

    def hide_within(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.hide(value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide_within(child) for key, child in value.items()}
        return [self.hide_within(child) for child in value] if isinstance(value, list) else value

    def last_in(self, text: str) -> str:
        end = len(text)
        while (start := text.rfind("<", 0, end)) >= 0:
            if (tag := _TAG.match(text, start)) and tag[0] in self._all:
                return tag[0]
            end = start
        return ""
