"""Kernel tests compare each Triton op with the torch version that defines it: on the GPU, or in the interpreter."""

import pytest
import torch

from paceline.kernels import runtime

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # the interpreter has no bf16 arithmetic
TOLERANCE = 1e-2 if ON_GPU else 1e-4


@pytest.fixture(autouse=True)
def triton_ops():
    torch.manual_seed(0)
    runtime.use(runtime.Gpu.of(DEVICE) if ON_GPU else runtime.Gpu("interpreter", 0, 12, 227 << 10))
    with DEVICE:
        yield
    runtime.use(None)


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def assert_near(found, expected, tolerance=TOLERANCE):
    assert found.shape == expected.shape
    assert error(found, expected) < tolerance


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def random_tree(rounds, nodes, vocabulary=4):
    """Siblings hold different tokens, and the last node of a wide tree is unused."""
    from paceline.kernels.batch import Tree

    lines = []
    for _ in range(rounds):
        grown = [(0, -1, 0, 1)]
        while len(grown) < nodes - (nodes > 4):
            token, parent = (
                int(torch.randint(vocabulary, ())),
                len(grown) - 1 - int(torch.randint(min(len(grown), 3), ())),
            )
            if (token, parent) not in [node[:2] for node in grown]:
                grown.append((token, parent, grown[parent][2] + 1, grown[parent][3] | 1 << len(grown)))
        lines.append(grown + [(0, -1, 0, 1 << len(grown))] * (nodes > 4))
    table = torch.tensor([[(*node[:3], (node[3] + 2**63) % 2**64 - 2**63) for node in line] for line in lines])
    return Tree(*(table[..., column].int() for column in range(3)), table[..., 3].contiguous())
