import dataclasses

import pytest
import torch

from paceline.kernels.gating import gated, gated_torch
from paceline.kernels.gemm.matrix import Matrix
from paceline.kernels.gemm.packing import pack
from paceline.kernels.moe.experts import mix_experts, mix_experts_torch
from paceline.kernels.moe.routing import route, route_torch
from paceline.kernels.norm import Branch, Norm, Term, add_norm, add_norm_torch
from tests.kernels.conftest import DTYPE, assert_near
from tests.kernels.test_gemm import random_matrix


@pytest.mark.parametrize("sandwiched", [False, True])
def test_add_norm(sandwiched):
    def weight():
        return torch.randn(2816, dtype=DTYPE)

    branch, residual, weights = Branch(Term(torch.randn(3, 5, 2816))), None, weight()
    if sandwiched:
        branch = Branch(branch.first._replace(weight=weight()), Term(torch.randn(8, 5, 2816), weight()), weight())
        residual, weights = torch.randn(5, 2816, dtype=DTYPE), torch.randn(3, 2816)
    arguments = residual, branch, Norm(weights, 1e-6, DTYPE), 0.3
    for found, expected in zip(add_norm(*arguments), add_norm_torch(*arguments), strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("kind", ["gelu", "sigmoid"])
def test_gating(kind):
    arguments = torch.randn(3, 1100, dtype=DTYPE), torch.randn(2, 3, 1500)[..., 400:], kind
    assert_near(gated(*arguments), gated_torch(*arguments))


def check_experts(name, rows, fp8_inputs=False, **tolerance):
    experts, x = 12, torch.randn(rows, 128, dtype=DTYPE)
    logits, scales = torch.randn(2, rows, experts) + torch.arange(experts) / 4, torch.rand(experts, dtype=DTYPE)
    found, expected = (
        op(logits, torch.zeros(experts, dtype=torch.int32), 3, True, scales) for op in (route, route_torch)
    )
    assert torch.equal(found.counts, expected.counts)
    matrices = random_matrix(name, experts * 384, 128), random_matrix(name, experts * 128, 192)
    packed = (dataclasses.replace(pack(matrix, DTYPE), fp8_inputs=fp8_inputs) for matrix in matrices)
    plain = (pack(Matrix("plain", matrix.dequantize()), torch.float32) for matrix in matrices)
    expected = mix_experts_torch(x.float(), expected, *plain, "gelu")
    assert_near(mix_experts(x, found, *packed, "gelu"), expected, **tolerance)


@pytest.mark.parametrize("name, rows", [("plain", 1), ("fp8", 5), ("nvfp4", 70), ("int4 32", 2)])
def test_experts(name, rows):
    check_experts(name, rows)


@pytest.mark.gpu
def test_experts_with_fp8_inputs():
    check_experts("fp8", 700, fp8_inputs=True, tolerance=0.07)


def test_a_broken_row_is_still_routed():
    routes = route(torch.full((1, 2, 12), torch.nan), torch.zeros(12, dtype=torch.int32), 3, True, None)
    assert routes.counts.sum() == 6 and routes.weights.isnan().all()
