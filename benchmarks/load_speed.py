"""How fast a checkpoint loads from the page cache, repacking included.

    python -m benchmarks.load_speed FOLDER [--quantization fp8]

FOLDER holds a config.json and a tensors.txt. A checkpoint with those tensors is written to a temporary folder, which
needs that much disk and free memory. If FOLDER has weights of its own, they are loaded instead.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import torch

from paceline.engine.config import EngineConfig
from paceline.engine.loading import load, select_device
from tests.weights.listing import write_stand_in


def time_loads(folder: Path, quantization: str | None, repeats: int) -> None:
    config = EngineConfig(model=str(folder), quantization=quantization, speculation=None)
    device, dtype = select_device(config)
    on_gpu = device.type == "cuda"
    gigabytes = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9
    for _ in range(repeats):
        began = time.perf_counter()
        loaded = load(config, device, dtype)
        if on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        figures = f"{gigabytes:.1f} GB of files in {seconds:.2f} s: {gigabytes / seconds:.1f} GB/s"
        figures += f"; host peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
        if on_gpu:
            kept, peak = torch.cuda.memory_allocated() / 1e9, torch.cuda.max_memory_allocated() / 1e9
            figures += f"; GPU {kept:.1f} GB kept, {peak:.1f} GB peak"
        print(figures, flush=True)
        del loaded
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quantization")
    parser.add_argument("--repeats", type=int, default=2, help="the first load also pays for starting CUDA's kernels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="paceline-load-") as scratch:
        folder = arguments.folder
        if not any(folder.glob("*.safetensors")):
            folder = write_stand_in(folder, Path(scratch), filled=True)
        time_loads(folder, arguments.quantization, arguments.repeats)


if __name__ == "__main__":
    main()
