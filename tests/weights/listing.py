"""Stand-ins for real checkpoints, with the names, dtypes and shapes that their tensors.txt lists."""

import json
import math
import re
import shutil

import torch

from paceline.engine.weights.files import DTYPES

SHARD_BYTES = 5 * 10**9
BLOCK_VALUES = 1 << 22


def read_listing(path):
    """{name: (dtype, shape)}."""
    tensors = {}
    for line in path.read_text().splitlines():
        if line and not line.startswith("#"):
            family, dtype, shape = line.split()
            tensors |= dict.fromkeys(_expand(family), (dtype, json.loads(shape)))
    return tensors


def _expand(family):
    """Braces hold numbers, ranges and stepped ranges: {0,2-4,5-59/6}."""
    match = re.fullmatch(r"(.*?)\{(.*?)\}(.*)", family)
    if not match:
        return [family]
    ranges = re.findall(r"(\d+)(?:-(\d+))?(?:/(\d+))?", match[2])
    numbers = [n for first, last, step in ranges for n in range(int(first), int(last or first) + 1, int(step or 1))]
    return [f"{match[1]}{number}{rest}" for number in numbers for rest in _expand(match[3])]


def write_stand_in(source, folder, filled=False):
    """Its files are holes that take no disk, unless `filled` with harmless values."""
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    shards, size = [{}], 0
    for name, (dtype, shape) in sorted(read_listing(source / "tensors.txt").items()):
        if size > SHARD_BYTES:
            shards, size = [*shards, {}], 0
        begin, size = size, size + math.prod(shape) * DTYPES[dtype].itemsize
        shards[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, size]}
    for index, header in enumerate(shards):
        _write_shard(folder / f"model-{index:05}.safetensors", header, filled)
    return folder


def _write_shard(path, header, filled):
    text, blocks = json.dumps(header).encode(), {}
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if not filled:
            file.truncate(file.tell() + max(tensor["data_offsets"][1] for tensor in header.values()))
            return
        for tensor in header.values():
            dtype, (begin, end) = tensor["dtype"], tensor["data_offsets"]
            if dtype not in blocks:
                blocks[dtype] = (torch.rand(BLOCK_VALUES) + 1).to(DTYPES[dtype]).view(torch.uint8).numpy()
            for position in range(begin, end, len(blocks[dtype])):
                file.write(blocks[dtype][: end - position])
