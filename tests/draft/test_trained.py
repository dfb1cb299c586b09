"""A tiny model and a DFlash drafter, trained for a few seconds, through the real server and `check-draft`."""

import json
import shutil
import subprocess
import sys

import llguidance
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paceline.engine.config import Speculation
from paceline.engine.protocol import Rules
from tests import tiny
from tests.draft import references, tiny_drafters
from tests.engine.harness import Harness, prompts
from tests.serving import ROOT, running_server

LETTERS, BLOCK, NEW_TOKENS = 40, 6, 20
TOKENS = [chr(code) for code in range(ord("A"), ord("A") + LETTERS)] + sorted(pre_tokenizers.ByteLevel.alphabet())
TOKENS = [*dict.fromkeys(TOKENS), "<mask>", "<end>"]
IDS = {"vocab_size": len(TOKENS), "eos_token_id": len(TOKENS) - 1, "pad_token_id": len(TOKENS) - 1}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
ASKED = [[token - 3 for token in prompt] for prompt in prompts(*range(6, 14), vocabulary=LETTERS + 3)]


def with_tokenizer(folder):
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{{ messages[-1].content | upper | replace(' ', '') | truncate(8, True, '', 0) }}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return folder


def fit(model, steps, loss):
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def train_target():
    """Its language: each letter has two successors, and the letter before chooses between them."""
    successors = torch.stack([torch.randperm(LETTERS) for _ in range(2)])
    texts = torch.randint(LETTERS, (256, 32))
    for at in range(2, texts.shape[1]):
        texts[:, at] = successors[(texts[:, at - 2] % 4 == 0).long(), texts[:, at - 1]]
    folder = shutil.copytree(
        tiny.checkpoint("gemma4", num_hidden_layers=2, **SIZES, **IDS), tiny.new_folder() / "model"
    )
    model = tiny.reference_model(folder)
    fit(model, 200, lambda: model(batch := texts[torch.randint(len(texts), (8,))], labels=batch).loss)

    save_file({n: t for n, t in model.state_dict().items() if n != "lm_head.weight"}, folder / "model.safetensors")
    return with_tokenizer(folder), model.eval().requires_grad_(False), texts


def train_drafter(target_folder, target, texts):
    """On Gemma's unscaled embedding, as the reference's own loop feeds it. That is not our default for this format."""
    layers = SIZES | {"layer_types": ["full_attention"] * 2}
    folder = tiny_drafters.dflash(target_folder, layers=layers, block_size=BLOCK, mask_token_id=len(TOKENS) - 2)
    model = type(model := references.z_lab_model(folder))(model.config)
    taps = target(texts, output_hidden_states=True).hidden_states[1]

    def loss():
        some, anchor = torch.randint(len(texts), (16,)), int(torch.randint(2, texts.shape[1] - BLOCK, ()))
        block = texts[some, anchor : anchor + BLOCK]
        masked = block.index_fill(1, torch.arange(1, BLOCK), model.mask_token_id)
        hidden = model(
            position_ids=torch.arange(anchor + BLOCK)[None],
            noise_embedding=target.model.embed_tokens.weight[masked],
            target_hidden=taps[some, :anchor],
        )
        return F.cross_entropy(target.lm_head(hidden[:, 1:]).mT, block[:, 1:])

    fit(model, 400, loss)
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder, model.eval()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    with torch.enable_grad():
        target_folder, target, texts = train_target()
        return target_folder, target, *train_drafter(target_folder, target, texts)


def reference_rounds(target, drafter, prompt, monkeypatch):
    from dflash import model as z_lab

    monkeypatch.setattr(z_lab, "_cuda_time", lambda: 0.0)
    done = z_lab.dflash_generate(drafter, target, torch.tensor([prompt]), NEW_TOKENS, None, return_stats=True)
    return done.output_ids[0, len(prompt) :].tolist(), len(done.acceptance_lengths)


def serve(target_folder, *flags):
    return running_server(target_folder, "--device", "cpu", "--kv-cache-memory-bytes", 32 << 20, *flags)


def replies(server, prompt, **options):
    choices = server.post("/v1/completions", prompt=prompt, return_token_ids=True, **options).json()["choices"]
    return [(choice["token_ids"], choice["text"], choice["finish_reason"]) for choice in choices]


def use(server):
    """The rounds that greedy replies take, those replies, and others that stop at a string or follow a grammar."""
    greedy = [tokens for tokens, _, _ in replies(server, ASKED, temperature=0, max_tokens=NEW_TOKENS)]
    rounds = server.metric("vllm:spec_decode_num_drafts_total")
    seeded = {"temperature": 0.8, "seed": 5 << 40, "max_tokens": NEW_TOKENS}
    stopped = replies(server, ASKED, stop=[text[9:12] for _, text, _ in replies(server, ASKED[:3], **seeded)], **seeded)
    shaped = replies(server, ASKED, structured_outputs={"regex": "([A-h]{5}[A-F]){3}"}, **seeded)
    assert "stop" in [reason for _, _, reason in stopped] and {len(text) for _, text, _ in shaped} == {18}
    return rounds, greedy, [reply[1:] for reply in stopped + shaped]


def test_the_server_accepts_what_the_reference_does_and_more_with_a_tree(trained, monkeypatch):
    target_folder, target, folder, drafter = trained
    texts, rounds = zip(*(reference_rounds(target, drafter, prompt, monkeypatch) for prompt in ASKED), strict=True)
    assert len(ASKED) * NEW_TOKENS / sum(rounds) > 2

    found = {}
    for nodes in (0, 24):
        shape = {"model": str(folder), "num_speculative_tokens": BLOCK - 1, "tree_nodes": nodes, "lookup": False}
        with serve(target_folder, "-sc", json.dumps(shape | {"conventions": ["other_embedding"]})) as server:
            found[nodes] = use(server)
            assert "may not fit" not in server.log()
    with serve(target_folder, "--no-speculation") as server:
        plain = use(server)
    assert found[0][1:] == found[24][1:] == plain[1:] and plain[1] == list(texts)
    assert found[0][0] == sum(rounds)
    assert found[24][0] < 0.95 * sum(rounds)


@pytest.mark.parametrize("kind", ["dflash2", "dspark", "eagle3", "assistant", "small model", "built-in head"])
def test_a_grammar_gives_one_text_whatever_drafts(trained, kind):
    target, folder = trained[0], None
    if kind == "built-in head":
        target = with_tokenizer(tiny_drafters.with_mtp_head(tiny.checkpoint("qwen3_5", **IDS)))
    else:
        folder = str(target if kind == "small model" else getattr(tiny_drafters, kind)(target))
    rules = Rules(grammar=llguidance.grammar_from("regex", "([A-z]{5}[A-F]){4}"), end_id=IDS["eos_token_id"])
    plain, drafted = (
        Harness(target, speculation=speculation).generate(
            *ASKED[:2], max_tokens=24, temperature=3.0, seed=5 << 40, rules=rules
        )
        for speculation in (None, Speculation(model=folder, tree_nodes=16, lookup=False))
    )
    assert [reply.tokens for reply in drafted] == [reply.tokens for reply in plain]
    assert all(max(reply.tokens[5::6]) < 6 for reply in plain) and sum(reply.rounds for reply in drafted) < 48


def check_draft(target_folder, folder):
    flags = ["--device", "cpu", "--max-tokens", "20", "--kv-cache-memory-bytes", str(32 << 20)]
    command = [sys.executable, "-m", "paceline", "check-draft", target_folder, folder, *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_check_draft_finds_the_convention_that_a_drafter_was_trained_with(trained):
    target_folder, _, folder, _ = trained
    done = check_draft(target_folder, folder)
    assert done.returncode == 0 and """Serve with -sc '{"conventions": ["other_embedding"]}'""" in done.stdout


def test_a_drafter_that_does_not_fit_is_reported(trained):
    untrained = tiny_drafters.dflash(trained[0])
    done = check_draft(trained[0], untrained)
    assert done.returncode == 1 and "does not fit" in done.stdout
    shape = {"model": str(untrained), "num_speculative_tokens": 1, "tree_nodes": 0, "lookup": False}
    with serve(trained[0], "-sc", json.dumps(shape)) as server:
        replies(server, ASKED * 4, temperature=0, max_tokens=40)
        assert server.log().count("may not fit this model") == 1
