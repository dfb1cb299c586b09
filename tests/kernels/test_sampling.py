import pytest
import torch

from paceline.kernels.batch import History, Tree, gather_torch
from paceline.kernels.draft.lookup import find_matches, find_matches_torch
from paceline.kernels.draft.tree import Lattice, grow, grow_torch
from paceline.kernels.limits import NOT_FINITE, NOTHING_ALLOWED
from paceline.kernels.sampling.accept import accept, accept_torch
from paceline.kernels.sampling.draw import draw, draw_torch
from paceline.kernels.sampling.ranking import Guess, rank, rank_torch
from paceline.kernels.sampling.settings import IN_PROMPT, IS_STOP, SamplerState, Settings
from tests.kernels.conftest import ON_GPU, ints, random_tree

VOCABULARY = 151936 if ON_GPU else 9000
SEEDED = {"temperature": 0.8, "seed_low": 0xFEDCBA98, "seed_high": 0x89ABCDEF}
SETTINGS = {
    "greedy": Settings(top_k=5),
    "plain": Settings(**SEEDED),
    "top-k": Settings(**SEEDED, top_k=3),
    "large top-k": Settings(**SEEDED, top_k=700),
    "top-p": Settings(**SEEDED, top_p=0.3),
    "wide top-p": Settings(**SEEDED, top_p=0.9),
    "tiny top-p": Settings(**SEEDED, top_p=1e-30),
    "min-p": Settings(**SEEDED, min_p=0.4),
    "all cuts": Settings(**SEEDED, top_k=20, top_p=0.6, min_p=0.05),
    "penalties": Settings(
        shaped=True, presence_penalty=1, frequency_penalty=2, repetition_penalty=1.3, first_stop_position=42
    ),
}


def make_state(*settings):
    lines = torch.tensor([Settings(), *settings], dtype=torch.float64)
    marks = torch.randint(3, (len(lines), VOCABULARY), dtype=torch.int32)
    for flag in (IN_PROMPT, IS_STOP):
        marks += (torch.rand(marks.shape) < 0.3) * flag.value
    return SamplerState(lines, marks, torch.randn(marks.shape))


def make_history(slots, vocabulary=4, length=40):
    return History(torch.randint(vocabulary, (slots, length + 100), dtype=torch.int32), ints(*[length] * slots))


def make_round(settings, width):
    tree = random_tree(1, width)
    return make_state(settings), gather_torch(make_history(2), ints(1), tree, None), tree


@pytest.mark.parametrize("name", SETTINGS)
def test_draws(name):
    width = 32 if ON_GPU else 4
    logits = torch.randn(width, VOCABULARY) * 2
    logits[:, :4] += 11 * (name == "penalties")
    arguments = logits, 30.0, *make_round(SETTINGS[name], width), None
    assert draw(*arguments).tolist() == draw_torch(*arguments).tolist()


@pytest.mark.parametrize("name", ["greedy", "all cuts"])
def test_masks_and_broken_rows(name):
    logits = torch.randn(4, VOCABULARY)
    logits[1, 5000] = torch.nan
    masks = torch.randint(-(2**31), 2**31, (4, -(-VOCABULARY // 32)), dtype=torch.int32)
    masks[2:] = 0
    masks[3, 200] = -(2**31)
    arguments = logits, 0.0, *make_round(SETTINGS[name], 4), masks
    found = draw(*arguments)[0].tolist()
    assert found == draw_torch(*arguments)[0].tolist()
    assert found[1:] == [NOT_FINITE, NOTHING_ALLOWED, 200 * 32 + 31]


def test_logprobs():
    state, slots = make_state(Settings(logprobs=5), Settings(logprobs=0)), ints(1, 0, 2)
    arguments = torch.randn(3, VOCABULARY) * 5, 30.0, 20, state, slots, ints(7, 8, 4000)
    found, expected = rank(*arguments), rank_torch(*arguments)
    assert torch.equal(found.ids[0, :5], expected.ids[0, :5])
    torch.testing.assert_close(found.logprobs[0, :5], expected.logprobs[0, :5], atol=1e-4, rtol=0)
    torch.testing.assert_close(found.logprobs[::2, -1], expected.logprobs[::2, -1], atol=1e-4, rtol=0)


def test_a_drafter_guesses_with_the_samplers_noise():
    state, logits = make_state(SETTINGS["plain"]), torch.randn(2, 5000) * 2
    guess = Guess(ints(9, 41), torch.randperm(VOCABULARY)[:5000].int())
    found, expected = (op(logits, 0.0, 7, state, ints(0, 1), guess) for op in (rank, rank_torch))
    assert torch.equal(found.ids, expected.ids)
    torch.testing.assert_close(found.logprobs, expected.logprobs, atol=1e-3, rtol=0)
    whole = torch.full((1, VOCABULARY), -1e4).index_copy_(1, guess.token_ids.long(), logits[1:])
    _, rows, tree = make_round(SETTINGS["plain"], 1)
    assert draw(whole, 0.0, state, rows, tree, None) == found.ids[1, 0]


@pytest.mark.parametrize("width", [1, 9, 64])
@pytest.mark.parametrize("forced", [0.0, 2.95])
def test_accept(width, forced):
    tree, slots = random_tree(6, width, vocabulary=2), ints(1, 2, 3, 4, 5, 0)
    history, state = make_history(6), make_state(*[SETTINGS["penalties"]] * 3, Settings(), Settings())
    history.anchors.add_(torch.arange(6))
    twins = History(*map(torch.clone, history)), SamplerState(*map(torch.clone, state))
    draws = torch.randint(2, (6, width), dtype=torch.int32)
    found, expected = (
        accept(history, state, slots, tree, draws, forced),
        accept_torch(*twins, slots, tree, draws, forced),
    )
    assert all(map(torch.equal, [*found, *history, *state], [*expected, *twins[0], *twins[1]]))
    assert width == 1 or (found.path[:, 2] > 0).any()


@pytest.mark.parametrize("vocabulary", [1, 3, 10000])
def test_lookup_finds_the_latest_longest_match(vocabulary):
    history, slots = make_history(3, vocabulary, length=700), ints(1, 2)
    history.anchors[2] = 3
    found, expected = (op(history, slots, 2, 8).amax(1) for op in (find_matches, find_matches_torch))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("sources", ["drafter", "lookup", "drafter lookup", "conditioned drafter lookup"])
@pytest.mark.parametrize("nodes, branches", [(8, False), (13, True)])
def test_trees(sources, nodes, branches):
    history, slots = make_history(4, vocabulary=5), ints(1, 2, 3)
    tokens = torch.rand(3, 4, 6).argsort()[..., :3].int().contiguous()
    logprobs = (torch.randn(3, 4, 3 if "conditioned" in sources else 1, 4) * 2).log_softmax(3)[..., :3].contiguous()
    lattice = Lattice(tokens, logprobs) if "drafter" in sources else None
    matches = find_matches_torch(history, slots, 2, 8) if "lookup" in sources else None
    arguments = history, slots, lattice, ints(1, 1, 0), matches, nodes, branches
    found, expected = grow(*arguments), grow_torch(*arguments)
    assert [part.tolist() for part in found] == [part.tolist() for part in expected]
    assert isinstance(found, Tree) and (found.depths > 1).any()
