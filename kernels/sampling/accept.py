"""Verification: descend from the anchor while a child holds the token drawn at its parent, and commit that path."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.batch import History, Tree
from paceline.kernels.device import await_inputs
from paceline.kernels.sampling import settings as column
from paceline.kernels.sampling.settings import SamplerState, real

GOLDEN = tl.constexpr(40503)
"""2**16 over the golden ratio: its multiples spread evenly, so forced lengths average out quickly."""


class Verdict(NamedTuple):
    """[rounds, nodes] int32, by depth."""

    path: Tensor
    """The accepted node, or -1."""
    tokens: Tensor
    """The token drawn there."""


def accept_torch(
    history: History, state: SamplerState, slots: Tensor, tree: Tree, draws: Tensor, forced_length: float
) -> Verdict:
    """Slot 0 pads a batch, and never advances. A `forced_length` replaces the decision, for timing random weights."""
    verdict = Verdict(torch.full_like(draws, -1), torch.zeros_like(draws))
    for round_, slot in enumerate(slots.tolist()):
        tokens, parents, depths, drawn = (part[round_].tolist() for part in (*tree[:3], draws))
        anchor = int(history.anchors[slot])
        path = [0]
        if forced_length:
            wanted = int(forced_length + anchor * GOLDEN.value % 65536 / 65536) - 1
            last = max(
                (depth, node)
                for node, depth in enumerate(depths)
                if depth <= wanted and parents[node] >= 0 or node == 0
            )[1]
            path = [node for node in range(last + 1) if tree.ancestors[round_, last] >> node & 1]
        else:
            for node, parent in enumerate(parents):
                if parent == path[-1] and tokens[node] == drawn[parent]:
                    path.append(node)
        emitted = draws[round_, path]
        verdict.path[round_, : len(path)], verdict.tokens[round_, : len(path)] = draws.new_tensor(path), emitted
        if slot > 0:
            emitted = emitted.clamp(min=0)
            history.tokens[slot, anchor + 1 : anchor + 1 + len(path)] = emitted
            history.anchors[slot] += len(path)
            if state.settings[slot, column.SHAPED.value]:
                state.marks[slot].index_add_(0, emitted, torch.ones_like(emitted))
    return verdict


@triton.jit(do_not_specialize=["longest", "vocabulary", "width"])
def _accept(
    Tokens: tl.tensor,
    Anchors: tl.tensor,
    Lines: tl.tensor,
    Marks: tl.tensor,
    Slots: tl.tensor,
    Drafts: tl.tensor,
    Parents: tl.tensor,
    Depths: tl.tensor,
    Ancestors: tl.tensor,
    Draws: tl.tensor,
    Path: tl.tensor,
    Emitted: tl.tensor,
    longest: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
    FORCED_LENGTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    nodes, first = tl.arange(0, 64), tl.program_id(0) * width
    live, bits = nodes < width, tl.full((64,), 1, tl.int64) << nodes.to(tl.int64)
    slot = tl.load(Slots + tl.program_id(0)).to(tl.int64)
    anchor = tl.load(Anchors + slot)
    parents, depths = tl.load(Parents + first + nodes, live, -1), tl.load(Depths + first + nodes, live, 0)
    ancestors = tl.load(Ancestors + first + nodes, live, -1)
    await_inputs(EARLY)

    if FORCED_LENGTH > 0:
        wanted = (FORCED_LENGTH + (anchor.to(tl.int64) * GOLDEN % 65536).to(tl.float32) / 65536).to(tl.int32) - 1
        last = tl.max(tl.where((parents >= 0) & (depths <= wanted), depths * 64 + nodes, 0)) % 64
        accepted = bits & tl.sum(tl.where(nodes == last, ancestors, 0)) != 0
    else:
        at_parent = tl.load(Draws + first + parents, parents >= 0, -1)
        holds = (nodes == 0) | (parents >= 0) & (tl.load(Drafts + first + nodes, live, 0) == at_parent)
        accepted = live & (ancestors & ~tl.sum(tl.where(holds, bits, 0)) == 0)
    count = tl.sum(accepted.to(tl.int32))
    draws = tl.load(Draws + first + nodes, accepted, 0)
    tl.store(Path + first + nodes, -1, live & (nodes >= count))
    tl.store(Emitted + first + nodes, 0, live & (nodes >= count))
    tl.store(Path + first + depths, nodes, accepted)
    tl.store(Emitted + first + depths, draws, accepted)
    if slot > 0:
        draws = tl.maximum(draws, 0)
        tl.store(Tokens + slot * longest + anchor + 1 + depths, draws, accepted)
        tl.store(Anchors + slot, anchor + count)
        if real(Lines + slot * column.COLUMNS, column.SHAPED) > 0:
            tl.atomic_add(Marks + slot * vocabulary + draws, 1, accepted)


@runtime.defined_by(accept_torch)
def accept(
    history: History, state: SamplerState, slots: Tensor, tree: Tree, draws: Tensor, forced_length: float
) -> Verdict:
    verdict = Verdict(torch.empty_like(draws), torch.empty_like(draws))
    runtime.launch(
        _accept,
        (len(draws),),
        *(*history, state.settings, state.marks, slots, *tree, draws, *verdict),
        *(history.tokens.stride(0), state.marks.stride(0), draws.shape[1]),
        FORCED_LENGTH=forced_length,
        num_warps=1,
    )
    return verdict
