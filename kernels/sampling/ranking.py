"""The best few tokens of each row with their log-probabilities: for replies' logprobs, and for drafters."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs, soft_cap
from paceline.kernels.sampling import settings as column
from paceline.kernels.sampling.draw import BLOCK, soft_cap_torch
from paceline.kernels.sampling.noise import gumbel, gumbel_torch
from paceline.kernels.sampling.settings import SamplerState, real, settings_of, whole


class Ranking(NamedTuple):
    ids: Tensor
    """[rows, count] int32, best first."""
    logprobs: Tensor


class Guess(NamedTuple):
    """Ranks tokens as the sampler would at `positions`: with the request's temperature and its very noise."""

    positions: Tensor
    token_ids: Tensor | None
    """The target's id for each column, if the drafter has its own vocabulary."""


def rank_torch(
    logits: Tensor, cap: float, count: int, state: SamplerState, slots: Tensor, view: Guess | Tensor
) -> Ranking:
    """With a `Guess`, every row is ranked.

    Otherwise `view` is each row's drawn token, which gets one more column, last, and a row is meant only as far as
    its request asks for logprobs.
    """
    if not isinstance(view, Guess) and not (state.settings[slots, column.LOGPROBS.value] >= 0).any():
        return _allocate(logits, count + 1)
    x = soft_cap_torch(logits, cap)
    if not isinstance(view, Guess):
        x = x.log_softmax(1)
        ids = torch.cat([x.topk(count).indices, view.clamp(min=0).view(-1, 1)], dim=1)
        return Ranking(ids.int(), x.gather(1, ids))
    tokens = torch.arange(x.shape[1], device=x.device) if view.token_ids is None else view.token_ids
    x = x.nan_to_num(0.0)
    for row, slot in enumerate(slots.tolist()):
        if (settings := settings_of(state, slot)).temperature > 0:
            x[row] = x[row] / settings.temperature + gumbel_torch(settings, view.positions[row], tokens)
    best = x.log_softmax(1).topk(count)
    return Ranking(tokens[best.indices].int(), best.values)


def _allocate(logits: Tensor, columns: int) -> Ranking:
    return Ranking(logits.new_empty(len(logits), columns, dtype=torch.int32), logits.new_empty(len(logits), columns))


@triton.jit
def _rank_blocks(
    Logits: tl.tensor,
    Lines: tl.tensor,
    Slots: tl.tensor,
    Positions: tl.tensor,
    TokenIds: tl.tensor,
    Values: tl.tensor,
    Columns: tl.tensor,
    LogSums: tl.tensor,
    VOCABULARY: tl.constexpr,
    CAP: tl.constexpr,
    COUNT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    await_inputs(EARLY)
    line = Lines + tl.load(Slots + row) * column.COLUMNS
    wanted = COUNT if Positions is not None else whole(line, column.LOGPROBS).to(tl.int32)
    if wanted >= 0:
        columns = block * BLOCK + tl.arange(0, BLOCK)
        live = columns < VOCABULARY
        x = soft_cap(tl.load(Logits + row * VOCABULARY + columns, live, 0.0), CAP)
        if Positions is not None:
            x = tl.where(tl.abs(x) < float("inf"), x, 0.0)
            temperature = real(line, column.TEMPERATURE)
            if temperature > 0:
                tokens = columns if TokenIds is None else tl.load(TokenIds + columns, live, 0)
                x = x / temperature + gumbel(line, tl.load(Positions + row), tokens)
        x = tl.where(live, x, -float("inf"))
        entry = row * tl.num_programs(0) + block
        top = tl.max(x)
        tl.store(LogSums + entry, top + tl.log(tl.sum(tl.exp(x - top))))
        for place in range(wanted):
            value, best = tl.max(x, 0, return_indices=True)
            tl.store(Values + entry * COUNT + place, value)
            tl.store(Columns + entry * COUNT + place, block * BLOCK + best)
            x = tl.where(tl.arange(0, BLOCK) == best, -float("inf"), x)


@triton.jit
def _merge_ranks(
    Logits: tl.tensor,
    Lines: tl.tensor,
    Slots: tl.tensor,
    Draws: tl.tensor,
    TokenIds: tl.tensor,
    Values: tl.tensor,
    Columns: tl.tensor,
    LogSums: tl.tensor,
    Ids: tl.tensor,
    Logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    CAP: tl.constexpr,
    COUNT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64)
    await_inputs(EARLY)
    line = Lines + tl.load(Slots + row) * column.COLUMNS
    wanted = COUNT if Draws is None else whole(line, column.LOGPROBS).to(tl.int32)
    if wanted >= 0:
        out = row * (COUNT if Draws is None else COUNT + 1)
        blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
        log_sums = tl.load(LogSums + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
        top = tl.max(log_sums)
        log_sum = top + tl.log(tl.sum(tl.exp(log_sums - top)))
        if Draws is not None:
            drawn = tl.maximum(tl.load(Draws + row), 0)
            tl.store(Ids + out + COUNT, drawn)
            tl.store(Logprobs + out + COUNT, soft_cap(tl.load(Logits + row * VOCABULARY + drawn), CAP) - log_sum)
        entries = tl.arange(0, triton.next_power_of_2(BLOCKS * COUNT))
        live = (entries < BLOCKS * COUNT) & (entries % COUNT < wanted)
        values = tl.load(Values + row * (BLOCKS * COUNT) + entries, live, -float("inf"))
        places = tl.arange(0, triton.next_power_of_2(COUNT))
        chosen = tl.zeros_like(places)
        for place in range(wanted):
            value, best = tl.max(values, 0, return_indices=True)
            tl.store(Logprobs + out + place, value - log_sum)
            chosen = tl.where(places == place, best, chosen)
            values = tl.where(entries == best, -float("inf"), values)
        ids = tl.load(Columns + row * (BLOCKS * COUNT) + chosen, (places < wanted) & (chosen < BLOCKS * COUNT), 0)
        if TokenIds is not None:
            ids = tl.load(TokenIds + ids)
        tl.store(Ids + out + places, ids, places < wanted)


@runtime.defined_by(rank_torch)
def rank(logits: Tensor, cap: float, count: int, state: SamplerState, slots: Tensor, view: Guess | Tensor) -> Ranking:
    rows, vocabulary = logits.shape
    blocks = runtime.ceil_div(vocabulary, BLOCK.value)
    positions, token_ids, draws = (*view, None) if isinstance(view, Guess) else (None, None, view)
    columns, values = _allocate(logits, blocks * count)
    log_sums = logits.new_empty(rows, blocks)
    ranking = _allocate(logits, count + (draws is not None))
    constants = {"VOCABULARY": vocabulary, "CAP": cap, "COUNT": count}
    inputs, summaries = (logits, state.settings, slots), (values, columns, log_sums)
    runtime.launch(_rank_blocks, (blocks, rows), *inputs, positions, token_ids, *summaries, **constants)
    runtime.launch(_merge_ranks, (rows,), *inputs, draws, token_ids, *summaries, *ranking, **constants)
    return ranking
