import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from paceline.engine.grammar import ConstraintError, RuleBook
from paceline.engine.protocol import Rules, Sampling, Submit
from tests.prompts.toys import write_toy

VOCAB_SIZE = 777
"""More than the tokenizer has, and not a multiple of 32."""
UNTOUCHED = 0x55555555


class Model:
    def __init__(self, folder):
        self.book = RuleBook(folder, VOCAB_SIZE)
        self.book.warm()
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.id = self.tokenizer.token_to_id
        self.eos, self.other_stop = self.id("<|im_end|>"), self.id("<|im_start|>")

    def start(self, stop_ids=None, **rules):
        sampling = Sampling(max_tokens=9, stop_ids=[self.eos] if stop_ids is None else stop_ids)
        request = Submit(id=1, prompt=[0], sampling=sampling, rules=Rules(end_id=self.eos, **rules))
        return self.book.start(request).result()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_toy(tmp_path_factory.mktemp("toy"), "qwen3"))


def filled(constraint, tokens=(0,), parents=(-1,)):
    masks = np.full((len(tokens), -(-VOCAB_SIZE // 32)), UNTOUCHED, np.int32)
    constraint.fill(tokens, parents, masks)
    return masks


def legal(constraint):
    words = filled(constraint)[0].tolist()
    return {token for token in range(32 * len(words)) if words[token // 32] >> token % 32 & 1}


def test_mask_is_the_tokens_whose_text_fits(model):
    constraint = model.start(grammar="start: /[a-z]+/")
    letters = {
        id for text, id in model.tokenizer.get_vocab().items() if text.isascii() and text.isalpha() and text.islower()
    }
    assert legal(constraint) == letters
    constraint.advance([model.id("a")])
    assert legal(constraint) == letters | {model.eos}


def test_complete_grammar_allows_only_the_requests_stop_ids(model):
    constraint = model.start([model.other_stop], grammar='start: "a"')
    constraint.advance([model.id("a")])
    assert legal(constraint) == {model.other_stop}


def test_without_stop_ids_the_reply_is_padded_with_eos(model):
    constraint = model.start([], grammar="start: /a+/")
    constraint.advance([model.id("a"), model.eos, model.eos])
    assert legal(constraint) == {model.eos}


def test_faults_fail_one_request(model):
    with pytest.raises(ConstraintError, match="missing"):
        model.start(grammar="start: missing")
    with pytest.raises(ConstraintError):
        model.start(grammar='start: "a"').advance([model.id("b")])
    assert legal(model.start(grammar='start: "a"')) == {model.id("a")}


def test_bad_words(model):
    constraint = model.start(bad_words=[[5], [6, 7], [8, 6, 9]])
    everything = set(range(VOCAB_SIZE))
    assert legal(constraint) == everything - {5}
    constraint.advance([6])
    assert legal(constraint) == everything - {5, 7}
    constraint.advance([8, 6])
    assert legal(constraint) == everything - {5, 7, 9}


def test_budget_binds_only_when_it_is_near(model):
    constraint = model.start(thinking_budget=5, starts_thinking=True)
    constraint.advance([model.id("a"), VOCAB_SIZE - 1])
    assert (constraint.binds(3), constraint.binds(4)) == (False, True)
    constraint.advance([model.id("a")] * 3)
    assert legal(constraint) == {model.id("</think>")}
    constraint.advance([model.id("</think>")])
    assert not constraint.binds(64)


def test_budget_counts_from_the_opener_and_only_at_the_start(model):
    opened, answering = model.start(thinking_budget=0), model.start(thinking_budget=0)
    opened.advance([model.id("Ċ"), model.id("<think>")])
    assert legal(opened) == {model.id("</think>")}
    answering.advance([model.id("a"), model.id("<think>")])
    assert not answering.binds(64)


@given(data=st.data(), nodes=st.integers(1, 64), with_grammar=st.booleans())
def test_each_row_of_a_tree_is_the_mask_after_its_path(model, data, nodes, with_grammar):
    a, b, close = model.id("a"), model.id("b"), model.id("</think>")
    rules = {"thinking_budget": 3, "starts_thinking": True, "bad_words": [[b, b]]}
    rules["grammar"] = f"start: /[ab]*/ <[{close}]> /a[ab]?/" if with_grammar else None
    tokens = [0] + [data.draw(st.sampled_from([a, a, b, close, model.eos])) for _ in range(1, nodes)]
    parents = [-1] + [data.draw(st.integers(max(node - 4, -1), node - 1)) for node in range(1, nodes)]
    constraint = model.start(**rules)
    constraint.advance([b])
    masks = filled(constraint, np.array(tokens), np.array(parents))
    assert np.array_equal(masks, filled(constraint, tokens, parents))

    paths, allowed = {0: [b]}, {}
    for node in range(nodes):
        if node and tokens[node] in allowed.get(parents[node], ()):
            paths[node] = [*paths[parents[node]], tokens[node]]
        if node in paths:
            fresh = model.start(**rules)
            fresh.advance(paths[node])
            allowed[node] = legal(fresh)
            assert np.array_equal(masks[node], filled(fresh)[0])
        else:
            assert (masks[node] == UNTOUCHED).all()
