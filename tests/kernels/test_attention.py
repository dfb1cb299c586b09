import pytest
import torch

from paceline.kernels.attention import wide
from paceline.kernels.attention.cache import Heads, LayerCache
from paceline.kernels.attention.compact import compact, compact_torch
from paceline.kernels.attention.paged import Sight, attend, attend_torch
from paceline.kernels.attention.rotary import Projection, Rotation, rotate_and_store, rotate_and_store_torch
from paceline.kernels.batch import History, Spans, gather, gather_torch
from tests.kernels.conftest import DTYPE, ON_GPU, assert_near, error, ints, random_tree

PAGES = 8
ANCHORS = ints(0, 190, 3, 0, 0)
LAYOUTS = {
    "64": (Heads(3, 64, 64), 3),
    "shared 128": (Heads(1, 128, 32, True), 4),
    "128": (Heads(2, 128, 128), 8),
    "256": (Heads(2, 256, 256), 2),
    "512": (Heads(1, 512, 512), 8),
    "shared 512": (Heads(2, 512, 128, True), 8),
}
QUICK = list(LAYOUTS) if ON_GPU else ["64", "shared 128"]


def make_rows(width, with_chunks=True, context=0):
    history = History(torch.randint(100, (5, PAGES * 64), dtype=torch.int32), ANCHORS.to(torch.ones(1).device))
    first = 2 * width
    chunks = Spans(ints([3, first, 70, 250], [4, first + 70, 5, 0], [0, 0, 0, 0]), first, 75, 70, None, context)
    arguments = history, ints(1, 2), random_tree(2, width), chunks if with_chunks else None
    rows = gather_torch(*arguments)
    found = gather(*arguments)
    assert all(map(torch.equal, [*found[:4], found.spans[0].table], [*rows[:4], rows.spans[0].table]))
    return rows


def make_cache(heads, rows, dtype=DTYPE, scales=(1.0, 1.0)):
    """Pages are shuffled, and what lies past each sequence's end is huge."""
    page_rows = heads.number * 64
    table = (torch.randperm(5 * PAGES) * page_rows).int().view(5, PAGES)
    stored = torch.randn(5 * PAGES * page_rows, heads.width)
    for slot in range(1, 5):
        end = int(rows.indices[rows.slots == slot].max()) + 1 if (rows.slots == slot).any() else 0
        for index in range(end, min(end + 64, PAGES * 64)):
            stored[table[slot, index // 64] + index % 64 :: 64][: heads.number] = 400
    return LayerCache(stored.to(dtype), table, heads, *scales)


def check_attention(layout, width, sight, context=0, **cache_options):
    (heads, group), rows = LAYOUTS[layout], make_rows(width, context=context)
    cache = make_cache(heads, rows, **cache_options)
    queries = torch.randn(
        len(rows.ids), heads.number * group, heads.query_dim, dtype=torch.half if cache_options else DTYPE
    )
    if heads.values_are_keys:  # as `rotate_and_store` leaves them
        queries[..., : heads.value_dim].unflatten(2, (2, -1))[..., : heads.key_dim // 2] = 0
    sight = sight._replace(scale=2 * heads.query_dim**-0.5)
    assert_near(attend(queries, cache, rows, sight), attend_torch(queries.float(), cache, rows, sight))


@pytest.mark.parametrize("layout", QUICK)
@pytest.mark.parametrize("width, window", [(1, 1 << 30), (8, 100), (64, 64)])
def test_trees_and_chunks(layout, width, window):
    check_attention(layout, width, Sight(0, window))


def test_an_image_sees_all_of_itself():
    rows = make_rows(1)
    rows = rows._replace(reach=rows.positions.clone())
    rows.reach[5:70] = rows.positions[69]
    cache, queries = make_cache(Heads(2, 64, 64), rows), torch.randn(77, 8, 64, dtype=DTYPE)
    expected = attend_torch(queries.float(), cache, rows, Sight(0.2, 100, whole_images=True))
    assert_near(attend(queries, cache, rows, Sight(0.2, 100, whole_images=True)), expected)
    assert error(attend(queries, cache, rows, Sight(0.2, 100)), expected) > 0.1


def test_two_programs_share_a_wide_head():
    check_attention("shared 512", 8, Sight(0))


@pytest.mark.parametrize("layout, scratch", [("512", 1 << 30), ("shared 512", 1 << 19)])
def test_wide_heads_as_two_gemms(layout, scratch, monkeypatch):
    monkeypatch.setattr(wide, "SCRATCH_BYTES", scratch)
    check_attention(layout, 1, Sight(0), context=320)


@pytest.mark.parametrize("whole_round", [False, True])
def test_draft_blocks(whole_round):
    heads, rows = Heads(2, 64, 64), make_rows(8, with_chunks=False)
    cache, sight = make_cache(heads, rows), Sight(0.2, 70, whole_round, fixed_window=True, first_key=1)
    queries = torch.randn(16, 4, 64, dtype=DTYPE)
    assert_near(attend(queries, cache, rows, sight), attend_torch(queries.float(), cache, rows, sight))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["256", "shared 512"])
def test_an_fp8_cache(layout):
    check_attention(layout, 8, Sight(0), dtype=torch.float8_e4m3fn, scales=(0.5, 2.0))


@pytest.mark.parametrize(
    "heads, pairs, span, norms",
    [
        (Heads(3, 64, 64), 32, 32, ""),
        (Heads(2, 256, 256), 128, 128, "qkv"),
        (Heads(2, 256, 256), 32, 32, "qk"),
        (Heads(2, 512, 128, True), 64, 256, "qkv"),
    ],
)
def test_norms_rotation_and_the_cache_write(heads, pairs, span, norms):
    rows, dim = make_rows(5, with_chunks=False), heads.value_dim
    angles = torch.randn(10, pairs)
    query_norm, key_norm = (torch.randn(dim, dtype=DTYPE) if name in norms else None for name in "qk")
    projection = Projection(6, True, query_norm, key_norm, "v" in norms, 1e-6)
    parts = torch.randn(2, 10, (6 + heads.number * (1 if heads.values_are_keys else 2)) * dim)
    cache = make_cache(heads, rows, scales=(0.5, 2.0))
    cache.rows.zero_()
    twin = cache._replace(rows=cache.rows.clone())
    arguments = parts, projection, Rotation(angles.cos(), angles.sin(), span)
    assert_near(rotate_and_store(*arguments, cache, rows, DTYPE), rotate_and_store_torch(*arguments, twin, rows, DTYPE))
    assert_near(cache.rows, twin.rows)


def test_compaction_moves_the_accepted_path():
    rows = make_rows(8, with_chunks=False)
    cache = make_cache(Heads(11, 64, 32, True), rows)
    expected = cache.rows.clone()
    paths = ints([0, 2, 3, 7, -1, -1, -1, -1], [0, 1, 4, -1, -1, -1, -1, -1])
    compact_torch(expected, cache.table, 11, rows.spans[0].table, paths)
    assert not torch.equal(cache.rows, expected)
    compact(cache.rows, cache.table, 11, rows.spans[0].table, paths)
    assert torch.equal(cache.rows, expected)
