"""Small device functions that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Waits for the kernel before this one, then lets the next one start.

    In that order, a kernel may read before its wait anything that its direct predecessor does not write.
    """
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointer: tl.tensor, size: tl.tensor) -> None:
    """Starts moving `size` bytes into L2. Needs sm90, and multiples of 16."""
    tl.inline_asm_elementwise(
        """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
        @first cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=&r,l,r",
        [pointer, size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def sum_parts(pointers: tl.tensor, mask: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Finishes a product that a GEMM left as partial sums."""
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP > 0:
        x = CAP * (2.0 * tl.sigmoid(x * (2.0 / CAP)) - 1.0)
    return x


@triton.jit
def gate(gates: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":  # the tanh form, since (1 + tanh(y)) / 2 = sigmoid(2y)
        return gates * tl.sigmoid(1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)) * values
    elif ACTIVATION == "silu":
        return gates * tl.sigmoid(gates) * values
    else:
        return tl.sigmoid(gates) * values
