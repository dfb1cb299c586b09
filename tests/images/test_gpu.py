"""Images through the server on a GPU, with Triton kernels, graphs and a drafter, against transformers in float32."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests import tiny
from tests.draft import tiny_drafters
from tests.engine.harness import reference_logprobs
from tests.engine.test_gpu import rms
from tests.images import seeing
from tests.images.stand_ins import data_url, image_part, picture
from tests.serving import running_server

WIDE, TALL, SMALL = picture(500, 300, 1), picture(200, 420, 2), picture(70, 90, 3)
PROMPTS = [[SMALL], ["Text alone."], ["Two: " * 30, WIDE, TALL, "and " * 90, SMALL, "three."], [TALL, "Once " * 40]]


def complete(server, parts):
    """Three favoured tokens make drafts hit at random."""
    content = [part if isinstance(part, str) else image_part(data_url(part)) for part in parts]
    reply = server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": content}],
        max_tokens=60,
        temperature=1.0,
        seed=len(parts),
        logit_bias={"70": 60, "80": 60, "90": 60},
        logprobs=True,
        return_token_ids=True,
    )
    assert reply.is_success, reply.text
    choice = reply.json()["choices"][0]
    logprobs = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
    return reply.json()["prompt_token_ids"], choice["token_ids"], logprobs


@pytest.mark.gpu
@pytest.mark.parametrize("style", seeing.STYLES)
def test_images_are_within_bf16_error(style):
    folder = seeing.checkpoint(style)
    drafter = json.dumps({"model": str(tiny_drafters.dflash(folder)), "tree_nodes": 8})
    flags = ["--speculative-config", drafter, "--max-num-seqs", 4, "--max-num-batched-tokens", 256]
    flags += ["--gpu-memory-utilization", 0.1]  # and not a size, so that the tower's memory is measured
    with running_server(folder, *flags) as server, ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = [*pool.map(partial(complete, server), PROMPTS), complete(server, PROMPTS[-1])]
        assert server.metric("vllm:prefix_cache_hits_total") >= 256
        assert "waited for a kernel" not in server.log()

    exact, rough = (tiny.reference_model(folder).cuda().to(dtype) for dtype in (torch.float32, torch.bfloat16))
    ours, theirs = [], []
    for parts, (prompt, tokens, found) in zip([*PROMPTS, PROMPTS[-1]], replies, strict=True):
        pictures = [part for part in parts if not isinstance(part, str)]
        expected, yardstick = (
            reference_logprobs(seeing.Reference(folder, pictures, model), prompt, tokens)[range(len(tokens)), tokens]
            for model in (exact, rough)
        )
        ours += (found - expected).tolist()
        theirs += (yardstick - expected).tolist()
    print(f"{style}: RMS logprob error {rms(ours):.4f}; transformers in BF16 {rms(theirs):.4f}")
    assert rms(ours) < 1.5 * rms(theirs)
