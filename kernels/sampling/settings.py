"""What the sampler knows of each request, by slot."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Settings(NamedTuple):
    """One line of `SamplerState.settings`. float64 holds the integers exactly."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed_low: int = 0
    seed_high: int = 0
    logprobs: int = -1
    shaped: bool = False
    """Whether the slot's marks and biases apply; the rest matter only then."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    first_stop_position: int = 0


class SamplerState(NamedTuple):
    settings: Tensor
    marks: Tensor
    """[slots, vocabulary] int32: how often a token was generated, and the two flags below."""
    biases: Tensor
    """[slots, vocabulary] float32."""


IN_PROMPT = tl.constexpr(1 << 29)
IS_STOP = tl.constexpr(1 << 30)

COLUMNS = tl.constexpr(len(Settings._fields))
TEMPERATURE, TOP_K, TOP_P, MIN_P, SEED_LOW, SEED_HIGH, LOGPROBS, SHAPED, PRESENCE, FREQUENCY, REPETITION, FIRST_STOP = (
    tl.constexpr(column) for column in range(len(Settings._fields))
)


def settings_of(state: SamplerState, slot: int) -> Settings:
    defaults, line = Settings(), state.settings[slot].tolist()
    return Settings(*(type(default)(value) for default, value in zip(defaults, line, strict=True)))  # type: ignore[arg-type]


@triton.jit
def real(line: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(line + COLUMN).to(tl.float32)


@triton.jit
def whole(line: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(line + COLUMN).to(tl.int64)
