"""Compiles every kernel that a server would, for GPUs that need not be here, and checks their shared memory.

python -m tests.kernels.compile sm90,sm120 MODEL_FOLDER [flags of `paceline serve`]

It needs only the folder's config.json, and a process without TRITON_INTERPRET.
"""

import sys
from types import SimpleNamespace

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget

from paceline.engine.loading import load
from paceline.engine.startup import compile_kernels, make_step
from paceline.kernels import runtime
from paceline.kernels.runtime import Gpu
from paceline.server.flags import read_launch

KIB = 1024
TARGETS = {
    "sm80": Gpu("cuda", 80, 108, 163 * KIB),
    "sm86": Gpu("cuda", 86, 82, 99 * KIB),
    "sm89": Gpu("cuda", 89, 128, 99 * KIB),
    "sm90": Gpu("cuda", 90, 132, 227 * KIB),
    "sm100": Gpu("cuda", 100, 148, 227 * KIB),
    "sm120": Gpu("cuda", 120, 188, 99 * KIB),
    "sm121": Gpu("cuda", 121, 48, 99 * KIB),
    "gfx1100": Gpu("hip", 110, 48, 64 * KIB),
    "gfx942": Gpu("hip", 94, 304, 64 * KIB),
}


def impersonate(gpu):
    amd = {110: ("gfx1100", 32), 94: ("gfx942", 64)}
    target = GPUTarget(gpu.backend, *(amd[gpu.capability] if gpu.backend == "hip" else (gpu.capability, 32)))
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=lambda _: 0
        )
    )
    runtime.use(gpu)


def kernels_for(name, config):
    impersonate(TARGETS[name])
    loaded = load(msgspec.structs.replace(config, load_format="dummy"), torch.device("meta"), torch.bfloat16)
    step, budget = make_step(config, loaded, 4096)
    return compile_kernels(step, budget, loaded.model.embedding, load=False)


def main(names, *flags):
    config, too_large = read_launch(flags, {}).settings.engine, 0
    for name in TARGETS if names == "all" else names.split(","):
        kernels = kernels_for(name, config)
        print(f"{name}: {len(kernels)} kernels, at most {max(k.metadata.shared for k in kernels) / KIB:.0f} KiB")
        for kernel in kernels:
            if kernel.metadata.shared > TARGETS[name].shared_bytes:
                too_large += 1
                print(f"  {kernel.name} takes {kernel.metadata.shared / KIB:.0f} KiB: {kernel.src.constants}")
    return too_large > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
