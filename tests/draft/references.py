"""Each drafter's reference implementation, as a function from a text to `follow(drafts) -> log-probabilities`.

The text ends with the anchor, and the result is over the target's tokens, for the place after `drafts`.
"""

import json
import os

import torch
import transformers
from safetensors.torch import load_file

from tests import tiny

os.environ["TORCHDYNAMO_DISABLE"] = "1"


def _read(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def _run(target, text):
    return target(torch.tensor([text]), output_hidden_states=True, use_cache=False)


def _spread(scores, tokens, vocabulary):
    return torch.full((vocabulary,), -torch.inf).index_put((tokens,), scores).log_softmax(0)


def z_lab_model(folder):
    from dflash import model as z_lab

    config, tensors = _read(folder)
    model = getattr(z_lab, config["architectures"][0])(transformers.Qwen3Config(**config))
    model.load_state_dict({name + ".weight" * name.endswith("codebook"): value for name, value in tensors.items()})
    return model.eval()


def z_lab(target_folder, folder):
    from dflash.model import extract_context_feature

    target, model = tiny.reference_model(target_folder), z_lab_model(folder)

    def start(text):
        block = torch.tensor([text[-1:] + [model.mask_token_id] * (model.block_size - 1)])
        hidden = model(
            position_ids=torch.arange(len(text) - 1 + model.block_size)[None],
            noise_embedding=target.get_input_embeddings()(block),
            target_hidden=extract_context_feature(_run(target, text[:-1]).hidden_states, model.target_layer_ids),
        )
        logits = model.compute_logits(hidden, target.lm_head)

        def follow(drafts):
            row = slice(len(drafts) + 1, len(drafts) + 2)
            if not hasattr(model, "candidate_selector"):
                return logits[0, row][0].log_softmax(0)
            previous = torch.tensor((text + drafts)[-1:])
            _, tokens, chances = model.candidate_selector.select(hidden[:, row], logits[:, row], previous, 1.0)
            return _spread(chances[0, 0].log(), tokens[0, 0], logits.shape[-1])

        return follow

    return start


def _speculator(target, folder):
    """Also the target's id for each of its tokens."""
    from speculators import SpeculatorModel, SpeculatorModelConfig

    raw, tensors = _read(folder)
    config = SpeculatorModelConfig.from_dict(raw)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.registry[raw["speculators_model_type"]](config)
    shared = {"embed_tokens.weight": target.get_input_embeddings().weight, "lm_head.weight": target.lm_head.weight}
    missing, unexpected = model.load_state_dict(shared | tensors, strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    return model.eval(), torch.arange(raw["draft_vocab_size"]) + tensors.get("d2t", 0)


def speculators_block(target_folder, folder):
    target = tiny.reference_model(target_folder)
    model, token_ids = _speculator(target, folder)
    size, first = model.block_size, int(not model.config.sample_from_anchor)

    def start(text):
        padded = text + [0] * size
        states, ids = _run(target, padded).hidden_states, torch.tensor([padded])
        taps = torch.cat([states[tap] for tap in model.target_layer_ids], dim=-1)
        at_anchor = torch.arange(len(padded))[None] == len(text) - 1
        hidden, logits, *_ = model._backbone_forward(taps, ids, at_anchor, states[-1], ids * 0, max_anchors=1)

        def follow(drafts):
            row, previous = first + len(drafts), torch.tensor([text[-1:] + drafts])
            tokens, scores = token_ids, logits[0, row]
            if selector := getattr(model, "candidate_selector", None):
                tokens, scores = selector.select(scores, hidden[0, row], previous[0, -1])
            if markov := getattr(model, "markov_head", None):
                bias = markov.block_bias(prev_token_ids=previous, hidden_states=hidden[:, first : row + 1])
                scores = scores + bias[0, -1]
            return _spread(scores, tokens, model.embed_tokens.num_embeddings)

        return follow

    return start
