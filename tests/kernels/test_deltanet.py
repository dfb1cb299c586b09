import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.attention.cache import StateCache
from paceline.kernels.batch import Spans, Tree
from paceline.kernels.deltanet.chunks import scan, scan_torch
from paceline.kernels.deltanet.commit import commit, commit_torch
from paceline.kernels.deltanet.convolve import Convolution, convolve, convolve_torch
from paceline.kernels.deltanet.output import norm_and_gate, norm_and_gate_torch
from paceline.kernels.deltanet.rounds import advance, verify, verify_torch
from paceline.kernels.deltanet.state import Layout, Memory, Tokens, Trail
from paceline.kernels.moe.shared import weigh_shared, weigh_shared_torch
from tests.kernels.conftest import DEVICE, DTYPE, ON_GPU, assert_near, ints, random_tree

LAYOUT = Layout(16, 48, 128) if ON_GPU else Layout(2, 4, 16)
SLICED = LAYOUT if ON_GPU else Layout(1, 2, 128)
"""Heads that several programs share."""
SLOTS, PAGES, LAYERS = 5, 5, 2
ROUNDS = [(1, 190), (2, 0), (3, 64), (0, 0)]
"""Slots and anchors: about to cross a page boundary, with no state yet, on a boundary, and padding."""
FIRST_CHUNK_ROW = 3


def make_memories(layout):
    """Two equal caches of shuffled pages, which are not zeroed."""
    page_rows = LAYERS * layout.state_rows
    table = ((1 + torch.randperm(SLOTS * PAGES)) * page_rows).int().view(SLOTS, PAGES)
    table[0] = 0
    rows = torch.randn((1 + SLOTS * PAGES) * page_rows, layout.dim).to(DTYPE).float()
    return Memory(StateCache(rows, table), layout), Memory(StateCache(rows.clone(), table), layout)


def assert_same_states(found, expected, **tolerance):
    """Row by row, so that a small region written wrongly is not lost in the whole."""
    touched = (found.cache.rows != expected.cache.rows).any(1)
    for ours, theirs in zip(*(memory.cache.rows[touched].split(512) for memory in (found, expected)), strict=True):
        if len(ours):
            assert_near(ours, theirs, **tolerance)


def make_chunks():
    table, row = [], FIRST_CHUNK_ROW
    for slot, count, base in [(1, 150, 128), (2, 5, 0), (3, 128, 64), (4, 63, 64), (0, 20, 0)]:
        table.append([slot, row, count, base])
        row += count
    return Spans(ints(*table, [0, 0, 0, 0]), FIRST_CHUNK_ROW, row - FIRST_CHUNK_ROW, 150)


def make_rounds(width):
    """The first round is a chain, and the others branch."""
    ancestors = random_tree(len(ROUNDS), width).ancestors
    ancestors[0] = Tree.chain(1, width, 0, DEVICE).ancestors
    table = ints(*([slot, index * width, width, base] for index, (slot, base) in enumerate(ROUNDS)))
    return Spans(table, 0, len(ROUNDS) * width, width, ancestors)


def make_tokens(layout, spans, alike=0.5, dtype=DTYPE):
    """Two equal sets. Heads range from forgetting at once to hardly at all."""
    rows, cues = spans.first + spans.rows, 2 * layout.key_heads
    heads = torch.randn(rows, layout.heads, layout.dim) + alike * torch.randn(layout.heads, layout.dim)
    heads[:, :cues] = F.normalize(heads[:, :cues], dim=2)
    decays = -torch.rand(rows, layout.value_heads) * torch.logspace(-3, 1.5, layout.value_heads)
    gates = torch.stack([(alike + 2 * torch.randn(rows, layout.value_heads)).sigmoid(), decays], dim=1)
    return [
        Tokens(heads.to(dtype), gates, torch.zeros(rows, layout.value_heads, layout.dim, dtype=dtype)) for _ in "ab"
    ]


def make_trail(layout, spans):
    trail = Trail.empty(layout, LAYERS, spans.rows, torch.empty(0, dtype=DTYPE))
    return Trail(*(tensor.normal_(0, 0.3) for tensor in trail))


@pytest.mark.parametrize("width", [0, 1, 5, 64])
def test_convolution(width):
    spans = make_rounds(width) if width else make_chunks()
    rows, heads, channels = spans.first + spans.rows, LAYOUT.value_heads, LAYOUT.heads * LAYOUT.dim
    product = torch.randn(2, rows, channels + 2 * heads)
    taps = torch.randn(4, LAYOUT.heads, LAYOUT.dim, dtype=DTYPE)
    weights = Convolution(taps, torch.rand(heads) + 0.1, torch.linspace(-15, 25, heads))
    results = []
    for op, memory in zip((convolve, convolve_torch), make_memories(LAYOUT), strict=True):
        tokens, trail = Tokens.empty(LAYOUT, product[0].to(DTYPE)), make_trail(LAYOUT, spans).layer(1)
        op(product, product[..., channels:], weights, memory, spans, tokens, trail if width > 1 else None)
        results.append((tokens.heads[spans.first :], tokens.gates[spans.first :], trail.inputs, memory))
    heads, gates, inputs, memories = zip(*results, strict=True)
    for ours, theirs in zip(*(tensor.split(LAYOUT.key_heads, dim=1) for tensor in heads), strict=True):
        assert_near(ours, theirs)
    torch.testing.assert_close(*gates, rtol=1e-3, atol=0)
    assert_same_states(*memories)
    if width > 1:
        assert_near(*inputs)


def check_advancing(op, layout, spans, tolerance, **token_options):
    (found, expected), memories = make_tokens(layout, spans, **token_options), make_memories(layout)
    op(found, memories[0], spans)
    scan_torch(expected, memories[1], spans)
    assert_near(found.out, expected.out, **tolerance)
    assert_same_states(*memories, **tolerance)


def test_chunks():
    check_advancing(scan, SLICED, make_chunks(), {})


def test_a_run_of_nearly_equal_keys_in_16_bits():
    """The worst case for the block solve: with BF16 operands the state is off by 3.6 %."""
    check_advancing(scan, LAYOUT, make_chunks(), {"tolerance": 0.05}, alike=30, dtype=DTYPE if ON_GPU else torch.half)


def test_single_tokens():
    check_advancing(advance, SLICED, make_rounds(1), {})


@pytest.mark.parametrize("layout, width", [(SLICED, 5), (LAYOUT, 32), (LAYOUT, 64)])
def test_trees_leave_the_state_alone(layout, width):
    spans, (memory, untouched) = make_rounds(width), make_memories(layout)
    tokens, trails = make_tokens(layout, spans), [make_trail(layout, spans).layer(1) for _ in "ab"]
    verify(tokens[0], memory, spans, trails[0])
    verify_torch(tokens[1], memory, spans, trails[1])
    assert torch.equal(memory.cache.rows, untouched.cache.rows)
    assert_near(tokens[0].out, tokens[1].out)
    for found, expected in zip(trails[0][1:], trails[1][1:], strict=True):
        assert_near(found, expected)


def test_committing_paths():
    spans, (found, expected) = make_rounds(5), make_memories(SLICED)
    paths = ints([0, 1, 2, 4, -1], [0, 3, -1, -1, -1], [0, -1, -1, -1, -1], [0, 1, -1, -1, -1])
    trail = make_trail(SLICED, spans)
    commit_torch(expected, spans, trail, paths)
    assert not torch.equal(found.cache.rows, expected.cache.rows)
    commit(found, spans, trail, paths)
    assert_same_states(found, expected, tolerance=1e-5)


def test_the_gated_norm():
    heads = torch.randn(3, LAYOUT.value_heads, LAYOUT.dim, dtype=DTYPE)
    arguments = heads, torch.randn(2, 3, heads[0].numel() + 48)[..., 32:-16], torch.randn(LAYOUT.dim, dtype=DTYPE), 1e-6
    assert_near(norm_and_gate(*arguments), norm_and_gate_torch(*arguments))


def test_the_shared_experts_gate():
    arguments = torch.randn(3, 5, 3072), torch.randn(5, 3072, dtype=DTYPE), torch.randn(3072) / 40
    assert_near(weigh_shared(*arguments), weigh_shared_torch(*arguments))
