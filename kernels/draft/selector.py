"""DFlash2's selector: scores each row's candidates given each candidate of the row before."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.batch import Rows
from paceline.kernels.device import await_inputs, sum_parts
from paceline.kernels.draft.tree import Lattice
from paceline.kernels.sampling import settings as column
from paceline.kernels.sampling.ranking import Ranking
from paceline.kernels.sampling.settings import SamplerState, real


class Codebooks(NamedTuple):
    """Each [vocabulary, rank]."""

    predecessors: Tensor
    successors: Tensor


def select_torch(
    ranking: Ranking, gates: Tensor, books: Codebooks, state: SamplerState, rows: Rows, drafts: slice
) -> Lattice:
    """`drafts` are the rows of each block that draft, and `gates` the parts of [rows, rank].

    The ranking has the request's temperature and noise in it already, so only the pair's term is divided.
    """
    block = rows.spans[0].longest
    tokens, logprobs, gates = (part.unflatten(0, (-1, block))[:, drafts] for part in (*ranking, gates.float().sum(0)))
    before = torch.cat([rows.ids[::block, None, None].expand_as(tokens[:, :1]), tokens[:, :-1]], dim=1)
    pairs = (books.predecessors[before] * gates[:, :, None]) @ books.successors[tokens].float().mT
    temperatures = state.settings[rows.slots[::block], column.TEMPERATURE.value].float().view(-1, 1, 1, 1)
    scores = logprobs[:, :, None] + pairs / torch.where(temperatures > 0, temperatures, 1.0)
    return Lattice(tokens.contiguous(), scores.log_softmax(3))


@triton.jit
def _select(
    Ids: tl.tensor,
    Logprobs: tl.tensor,
    Gates: tl.tensor,
    Predecessors: tl.tensor,
    Successors: tl.tensor,
    Lines: tl.tensor,
    RowIds: tl.tensor,
    Slots: tl.tensor,
    Tokens: tl.tensor,
    Scores: tl.tensor,
    ROWS: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    depth, top = tl.program_id(0), tl.program_id(1) * ROWS
    row, places = top + FIRST + depth, tl.arange(0, max(triton.next_power_of_2(COUNT), 16))
    live, dims = places < COUNT, tl.arange(0, max(triton.next_power_of_2(RANK), 16))[None, :]
    await_inputs(EARLY)
    tokens = tl.load(Ids + row * COUNT + places, live, 0)
    before = tl.where(
        depth > 0, tl.load(Ids + (row - 1) * COUNT + places, live & (depth > 0), 0), tl.load(RowIds + top)
    )
    gates = sum_parts(Gates + row * RANK + dims, dims < RANK, tl.num_programs(1) * ROWS * RANK, PARTS)
    left = tl.load(Predecessors + before[:, None] * RANK + dims, dims < RANK, 0.0).to(tl.float32) * gates
    right = tl.load(Successors + tokens[:, None] * RANK + dims, dims < RANK, 0.0).to(tl.float32)
    temperature = real(Lines + tl.load(Slots + top) * column.COLUMNS, column.TEMPERATURE)
    scores = tl.dot(left, tl.trans(right)) / tl.where(temperature > 0, temperature, 1.0)
    scores += tl.load(Logprobs + row * COUNT + places, live, -float("inf"))[None, :]
    scores -= tl.max(scores, 1)[:, None]
    scores -= tl.log(tl.sum(tl.exp(scores), 1))[:, None]
    out = (tl.program_id(1) * tl.num_programs(0) + depth) * COUNT + places
    tl.store(Tokens + out, tokens, live)
    tl.store(Scores + out[:, None] * COUNT + places[None, :], scores, live[:, None] & live[None, :])


@runtime.defined_by(select_torch)
def select(
    ranking: Ranking, gates: Tensor, books: Codebooks, state: SamplerState, rows: Rows, drafts: slice
) -> Lattice:
    spans, count, depths = rows.spans[0], ranking.ids.shape[1], drafts.stop - drafts.start
    tokens = ranking.ids.new_empty(len(spans.table), depths, count)
    lattice = Lattice(tokens, ranking.logprobs.new_empty(*tokens.shape, count))
    runtime.launch(
        _select,
        (depths, len(tokens)),
        *(*ranking, gates, *books, state.settings, rows.ids, rows.slots, *lattice),
        ROWS=spans.longest,
        FIRST=drafts.start,
        COUNT=count,
        RANK=gates.shape[2],
        PARTS=len(gates),
    )
    return lattice
