"""Logprobs in the three shapes that clients read."""

from paceline.engine.protocol import Logprob
from paceline.server.generation import Choice
from paceline.server.replies import Json
from paceline.server.sampling import GenerationRequest
from paceline.server.service import Service

FLOOR = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class LogprobWriter:
    def __init__(self, service: Service, request: GenerationRequest) -> None:
        self._vocabulary = service.model.vocabulary
        self._as_ids = request.return_tokens_as_token_ids

    def chat(self, tokens: list[int], logprobs: list[Logprob]) -> list[Json]:
        return [
            self._entry(token, scores.logprob) | {"top_logprobs": [self._entry(*best) for best in _best(scores)]}
            for token, scores in zip(tokens, logprobs, strict=True)
        ]

    def completion(self, tokens: list[int], logprobs: list[Logprob | None], offsets: list[int]) -> Json:
        """The first token of an echoed prompt has no logprob."""
        pairs = list(zip(tokens, logprobs, strict=True))
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [scores and max(scores.logprob, FLOOR) for scores in logprobs],
            "top_logprobs": [scores and self._by_name(token, scores) for token, scores in pairs],
            "text_offset": offsets,
        }

    def prompt(self, choice: Choice) -> list[Json | None]:
        """vLLM's `prompt_logprobs`: at each place, the token itself and the best ones, by id."""
        places: list[Json | None] = [None]
        for token, scores in zip(choice.submit.prompt[1:], choice.start.prompt_logprobs or [], strict=True):
            ranks = {best: rank for rank, best in enumerate(scores.top_ids, 1)}
            places.append(
                {
                    str(key): {"logprob": max(logprob, FLOOR), "rank": ranks.get(key), "decoded_token": self._name(key)}
                    for key, logprob in [(token, scores.logprob), *_best(scores)]
                }
            )
        return places

    def _by_name(self, token: int, scores: Logprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for key, logprob in [*_best(scores), (token, scores.logprob)]:
            named.setdefault(self._name(key), max(logprob, FLOOR))  # parts of characters share a name: keep the best
        return named

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = list(self._vocabulary.bytes_of(token)) if self._vocabulary else None
        return {"token": self._name(token), "logprob": max(logprob, FLOOR), "bytes": spelling}

    def _name(self, token: int) -> str:
        return self._vocabulary.text_of(token) if self._vocabulary and not self._as_ids else f"token_id:{token}"


def _best(scores: Logprob) -> list[tuple[int, float]]:
    return list(zip(scores.top_ids, scores.top_logprobs, strict=True))
