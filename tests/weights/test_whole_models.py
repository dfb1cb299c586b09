"""Through the engine, a checkpoint in each format gives transformers' logprobs on its dequantized weights."""

import pytest
import torch

from paceline.engine.config import EngineConfig
from paceline.engine.protocol import Sampling, Submit
from paceline.engine.startup import start
from tests.weights import quantized
from tests.weights.helpers import skip_unless_served

PROMPT = torch.randint(3, 500, (120,), generator=torch.Generator().manual_seed(0))


def engine_logprobs(case, **settings):
    skip_unless_served(EngineConfig(model=str(quantized.CASES[case].base())))
    folder = quantized.checkpoint(case)
    limits = {"max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 1 << 24}
    engine, _ = start(EngineConfig(model=str(folder), speculation=None, **limits, **settings))
    engine.handle(Submit(id=1, prompt=PROMPT.tolist(), sampling=Sampling(max_tokens=1, prompt_logprobs=0)))
    outputs = []
    while engine.busy:
        engine.step(lambda report: outputs.extend(report.outputs))
    return torch.tensor([entry.logprob for entry in outputs[0].start.prompt_logprobs])


@torch.no_grad()
def reference_logprobs(case):
    logprobs = quantized.reference_model(case)(PROMPT[None]).logits[0].log_softmax(dim=1)
    return logprobs[:-1].gather(1, PROMPT[1:, None])[:, 0]


@pytest.mark.parametrize("case", quantized.CASES)
def test_float32_equals_transformers(case):
    logprobs = engine_logprobs(case, device="cpu", dtype="float32")
    torch.testing.assert_close(logprobs, reference_logprobs(case), rtol=0, atol=0.002)


@pytest.mark.gpu
@pytest.mark.parametrize("case", quantized.CASES)
def test_the_triton_path_is_close_to_transformers(case):
    logprobs = engine_logprobs(case, device="cuda", kv_cache_dtype="bfloat16")
    # The median, since rounding flips a few tokens' experts. Logprobs spread by 2, so wrong weights err by over 1.
    limit = 0.06 if quantized.CASES[case].activation_bits == 16 else 0.3
    assert (logprobs - reference_logprobs(case)).abs().median() < limit
