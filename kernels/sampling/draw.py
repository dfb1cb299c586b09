"""Draws one token at each node of each round: the argmax of the processed logits plus keyed Gumbel noise."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import limits, runtime
from paceline.kernels.batch import Rows, Tree
from paceline.kernels.device import await_inputs, soft_cap
from paceline.kernels.sampling import settings as column
from paceline.kernels.sampling.noise import gumbel, gumbel_torch
from paceline.kernels.sampling.settings import IN_PROMPT, IS_STOP, SamplerState, Settings, real, settings_of, whole

NOT_FINITE = tl.constexpr(limits.NOT_FINITE)
NOTHING_ALLOWED = tl.constexpr(limits.NOTHING_ALLOWED)

BLOCK = tl.constexpr(2048)
GROUP = tl.constexpr(64)
"""Truncation looks only at groups of tokens whose best could survive it."""


def soft_cap_torch(logits: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


def draw_torch(logits: Tensor, cap: float, state: SamplerState, rows: Rows, tree: Tree, masks: Tensor | None) -> Tensor:
    """[rounds, nodes] int32. Bit t of a row of `masks` allows token t."""
    width = tree.tokens.shape[1]
    vocabulary = torch.arange(logits.shape[1], device=logits.device)
    draws = torch.empty_like(tree.tokens)
    for round_ in range(len(draws)):
        mine = slice(round_ * width, (round_ + 1) * width)
        slot, positions = int(rows.slots[mine.start]), rows.positions[mine, None] + 1
        settings = settings_of(state, slot)
        x = soft_cap_torch(logits[mine], cap)
        if settings.shaped:
            on_path = (tree.ancestors[round_, :, None] >> torch.arange(1, width, device=x.device) & 1).int()
            marks = state.marks[slot].repeat(width, 1).index_add(1, tree.tokens[round_, 1:], on_path)
            x = _shape_torch(x + state.biases[slot], marks, positions, settings)
        if masks is not None:
            x = x.masked_fill(masks[mine][:, vocabulary // 32] >> vocabulary % 32 & 1 == 0, -math.inf)
        if settings.temperature > 0:
            x = _truncate_torch(x / settings.temperature, settings) + gumbel_torch(settings, positions, vocabulary)
        best = x.max(1)
        chosen = best.indices.masked_fill(best.values == -math.inf, NOTHING_ALLOWED.value)
        draws[round_] = chosen.masked_fill(~logits[mine].sum(1).isfinite(), NOT_FINITE.value)
    return draws


def _shape_torch(x: Tensor, marks: Tensor, positions: Tensor, settings: Settings) -> Tensor:
    counts = marks % IN_PROMPT.value
    penalty = settings.repetition_penalty
    x = torch.where(marks % IS_STOP.value > 0, torch.where(x > 0, x / penalty, x * penalty), x)
    x = x - settings.frequency_penalty * counts - settings.presence_penalty * (counts > 0)
    return x.masked_fill((marks >= IS_STOP.value) & (positions < settings.first_stop_position), -math.inf)


def _truncate_torch(x: Tensor, settings: Settings) -> Tensor:
    if settings.top_k > 0:
        x = x.masked_fill(x < x.topk(settings.top_k).values[:, -1:], -math.inf)
    if settings.top_p < 1:
        ranked = x.sort(descending=True).values
        needed = (ranked.softmax(1).cumsum(1) < settings.top_p).sum(1, keepdim=True)
        x = x.masked_fill(x < ranked.gather(1, needed.clamp(max=x.shape[1] - 1)), -math.inf)
    if settings.min_p > 0:
        x = x.masked_fill(x < x.amax(1, keepdim=True) + math.log(settings.min_p), -math.inf)
    return x


@triton.jit
def _truncates(line: tl.tensor) -> tl.tensor:
    cuts = (real(line, column.TOP_K) > 0) | (real(line, column.TOP_P) < 1) | (real(line, column.MIN_P) > 0)
    return cuts & (real(line, column.TEMPERATURE) > 0)


@triton.jit(do_not_specialize=["width"])
def _process(
    Logits: tl.tensor,
    Lines: tl.tensor,
    Marks: tl.tensor,
    Biases: tl.tensor,
    Slots: tl.tensor,
    Positions: tl.tensor,
    Drafts: tl.tensor,
    Ancestors: tl.tensor,
    Masks: tl.tensor,
    Processed: tl.tensor,
    GroupTops: tl.tensor,
    Tops: tl.tensor,
    LogMasses: tl.tensor,
    Winners: tl.tensor,
    width: tl.tensor,
    VOCABULARY: tl.constexpr,
    CAP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each block's winner and, if the request truncates, what `_select` needs to find the cut."""
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    entry = row * tl.num_programs(0) + block
    slot, position = tl.load(Slots + row).to(tl.int64), tl.load(Positions + row) + 1
    line = Lines + slot * column.COLUMNS
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    allowed = tokens < VOCABULARY
    await_inputs(EARLY)

    x = tl.load(Logits + row * VOCABULARY + tokens, allowed, 0.0)
    finite = tl.min((tl.abs(x) < float("inf")).to(tl.int32)) == 1
    x = soft_cap(x, CAP)
    if real(line, column.SHAPED) > 0:
        x += tl.load(Biases + slot * VOCABULARY + tokens, allowed, 0.0)
        marks = tl.load(Marks + slot * VOCABULARY + tokens, allowed, 0)
        ancestors, first = tl.load(Ancestors + row), row // width * width
        for node in range(1, row - first + 1):
            marks += ((ancestors >> node & 1 != 0) & (tokens == tl.load(Drafts + first + node))).to(tl.int32)
        counts, penalty = marks % IN_PROMPT, real(line, column.REPETITION)
        x = tl.where(marks % IS_STOP > 0, tl.where(x > 0, x / penalty, x * penalty), x)
        x -= real(line, column.FREQUENCY) * counts + tl.where(counts > 0, real(line, column.PRESENCE), 0.0)
        allowed &= (marks < IS_STOP) | (position >= whole(line, column.FIRST_STOP))
    if Masks is not None:
        words = tl.load(Masks + row * ((VOCABULARY + 31) // 32) + tokens // 32, allowed, 0)
        allowed &= words >> tokens % 32 & 1 != 0
    temperature = real(line, column.TEMPERATURE)
    x = tl.where(allowed, x / tl.where(temperature > 0, temperature, 1.0), -float("inf"))

    if _truncates(line):
        tl.store(Processed + entry * BLOCK + tl.arange(0, BLOCK), x)
        groups = tl.max(tl.reshape(x, (BLOCK // GROUP, GROUP)), 1)
        tl.store(GroupTops + entry * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP), groups)
        highest = tl.maximum(tl.max(groups), -1e38)
        tl.store(LogMasses + entry, highest + tl.log(tl.sum(tl.exp(x - highest))))
    if (temperature > 0) & (real(line, column.TOP_K) == 0):
        x += gumbel(line, position, tokens)
    top, winner = tl.max(x, 0, return_indices=True)
    tl.store(Tops + entry, top)
    tl.store(Winners + entry, tl.where(finite, block * BLOCK + winner, NOT_FINITE))


@triton.jit
def _from_rank(rank: tl.tensor) -> tl.tensor:
    """The float with this place in the order of all floats; NaN below the place of minus infinity."""
    return tl.where(rank >> 31 == 1, rank ^ 0x80000000, rank ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _load_groups(Processed: tl.tensor, Groups: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tuple:
    places = at + tl.arange(0, 128)
    tokens = tl.load(Groups + places, places < count, 0)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tokens, tl.load(Processed + tokens, (places < count)[:, None], -float("inf"))


@triton.jit
def _kth_best(
    nearest: tl.tensor, Processed: tl.tensor, Groups: tl.tensor, count: tl.tensor, k: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """The highest cut that keeps `k` values, found bit by bit; NaN or -inf if there are fewer.

    The values are `nearest`, in registers, and any more of the first `count` groups.
    """
    rank = tl.zeros((), tl.uint32)
    for bit in range(BITS):
        trial = rank | tl.full((), 0x80000000, tl.uint32) >> tl.cast(bit, tl.uint32)
        cut = _from_rank(trial)
        kept = tl.sum(tl.where(nearest < cut, 0, 1))
        for at in range(nearest.shape[0], count, 128):
            kept += tl.sum(tl.where(_load_groups(Processed, Groups, at, count)[1] < cut, 0, 1))
        rank = tl.where(kept >= k, trial, rank)
    return _from_rank(rank)


@triton.jit
def _mass_above(Processed: tl.tensor, Groups: tl.tensor, count: tl.tensor, cut: tl.tensor, top: tl.tensor) -> tl.tuple:
    """Relative to `top`: the mass of what is over `cut`, and of what is not under it."""
    over, level = tl.zeros((128, GROUP), tl.float32), tl.zeros((128, GROUP), tl.float32)
    for at in range(0, count, 128):
        x = _load_groups(Processed, Groups, at, count)[1]
        over += tl.where(x > cut, tl.exp(x - top), 0.0)
        level += tl.where(x < cut, 0.0, tl.exp(x - top))
    return tl.sum(over), tl.sum(level)


@triton.jit
def _select(
    Lines: tl.tensor,
    Slots: tl.tensor,
    Positions: tl.tensor,
    Processed: tl.tensor,
    GroupTops: tl.tensor,
    Tops: tl.tensor,
    LogMasses: tl.tensor,
    Winners: tl.tensor,
    Groups: tl.tensor,
    Draws: tl.tensor,
    BLOCKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = BLOCKS * (BLOCK // GROUP)
    row = tl.program_id(0).to(tl.int64)
    line, position = Lines + tl.load(Slots + row) * column.COLUMNS, tl.load(Positions + row) + 1
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    await_inputs(EARLY)
    tops = tl.load(Tops + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
    winners = tl.load(Winners + row * BLOCKS + blocks, blocks < BLOCKS, 0)
    top, best = tl.max(tops, 0, return_indices=True)
    token = tl.sum(tl.where(blocks == best, winners, 0))
    finite = tl.min(winners) >= 0

    if _truncates(line) & finite & (top > -float("inf")):
        Processed += row * (BLOCKS * BLOCK)
        Groups += row * GROUPS
        top_k, top_p = real(line, column.TOP_K), real(line, column.TOP_P)
        groups = tl.arange(0, triton.next_power_of_2(GROUPS))
        group_tops = tl.load(GroupTops + row * GROUPS + groups, groups < GROUPS, -float("inf"))
        top = tl.max(group_tops)
        mass = tl.sum(tl.exp(tl.load(LogMasses + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf")) - top))
        cut = top + tl.log(real(line, column.MIN_P))
        if top_k > 0:
            floor = _kth_best(group_tops, Processed, Groups, 0, top_k, 20)
        else:  # the winner among all tokens stands, or else a likelier one wins
            floor = tl.maximum(cut, tl.load(Processed + token))
        kept = ~(group_tops < floor) & (group_tops > -float("inf"))
        count = tl.sum(kept.to(tl.int32))
        tl.store(Groups + tl.cumsum(kept.to(tl.int32), 0) - 1, groups, kept)
        tl.debug_barrier()

        if top_k > 0:
            floor = _kth_best(_load_groups(Processed, Groups, 0, count)[1], Processed, Groups, count, top_k, 32)
            mass = _mass_above(Processed, Groups, count, floor, top)[1]
            cut = tl.where(floor > cut, floor, cut)
        # A winner outside the nucleus rules out itself and all that is less likely; the next is tried.
        ruled_out, outside = -float("inf"), True
        while outside:
            best_score = -float("inf")
            for at in range(0, count, 128):
                tokens, x = _load_groups(Processed, Groups, at, count)
                scores = tl.where((x >= cut) & (x > ruled_out), x + gumbel(line, position, tokens), -float("inf"))
                score = tl.max(scores)
                token = tl.where(score > best_score, tl.min(tl.where(scores == score, tokens, 1 << 30)), token)
                best_score = tl.maximum(score, best_score)
            ruled_out = tl.load(Processed + token)
            likelier = _mass_above(Processed, Groups, count, ruled_out, top)[0]
            outside = (top_p < 1) & (likelier > 0) & (likelier >= top_p * mass)
    tl.store(Draws + row, tl.where(finite, tl.where(top > -float("inf"), token, NOTHING_ALLOWED), NOT_FINITE))


@runtime.defined_by(draw_torch)
def draw(logits: Tensor, cap: float, state: SamplerState, rows: Rows, tree: Tree, masks: Tensor | None) -> Tensor:
    count, vocabulary = logits.shape
    blocks = runtime.ceil_div(vocabulary, BLOCK.value)
    processed = logits.new_empty(count, blocks * BLOCK.value)
    group_tops = logits.new_empty(count, blocks * BLOCK.value // GROUP.value)
    tops, log_masses = logits.new_empty(count, blocks), logits.new_empty(count, blocks)
    winners, groups = torch.empty_like(tops, dtype=torch.int32), torch.empty_like(group_tops, dtype=torch.int32)
    draws = torch.empty_like(tree.tokens)
    summaries = processed, group_tops, tops, log_masses, winners
    runtime.launch(
        _process,
        (blocks, count),
        *(logits, *state, rows.slots, rows.positions, tree.tokens, tree.ancestors, masks, *summaries, draws.shape[1]),
        VOCABULARY=vocabulary,
        CAP=cap,
    )
    runtime.launch(
        _select,
        (count,),
        *(state.settings, rows.slots, rows.positions, *summaries, groups, draws),
        BLOCKS=blocks,
        num_warps=16 if runtime.gpu().backend == "cuda" else 8,
    )
    return draws
