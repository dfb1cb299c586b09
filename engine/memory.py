"""How much memory the engine may take, and whether a model's weights fit in it."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import psutil
import torch
from msgspec.structs import replace

from paceline.engine import hub
from paceline.engine.config import EngineConfig
from paceline.engine.errors import StartupError
from paceline.engine.loading import load
from paceline.kernels import runtime
from paceline.kernels.gemm.packing import Weight

GIB = 1 << 30
SYSTEM_BYTES = 8 * GIB
"""Left to the system where it shares the GPU's memory, or an eighth of a smaller one."""


def room(config: EngineConfig, device: torch.device) -> int:
    """The bytes that the engine may take beyond what it holds."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available + psutil.swap_memory().free)
    free, total = torch.cuda.mem_get_info(device)
    spare = free - GIB
    if torch.cuda.get_device_properties(device).is_integrated and not torch.version.hip:
        # CUDA counts the page cache as used, and the checkpoint has just filled that.
        spare = int(psutil.virtual_memory().available) - min(SYSTEM_BYTES, total // 8)
    return min(int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device), spare)


def refuse_if_too_large(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Reads no weights, and so downloads none."""
    if config.load_format == "dummy":  # nothing is fetched or read, so trying is as quick
        return
    available, stored = room(config, device), _stored_bytes(hub.fetch(config.model, config.revision))
    growth = 1 if runtime.uses_triton() else 2 * dtype.itemsize  # without kernels, 4-bit weights are unpacked
    if 0 < stored * growth <= available or (needed := weight_bytes(config, dtype)) <= max(available, 0):
        return
    advice = "Use a smaller model or a quantized checkpoint"
    for quantization in ("nvfp4", "fp8") if runtime.uses_triton() else ():
        if 0 < (smaller := weight_bytes(replace(config, quantization=quantization), dtype)) <= available - 2 * GIB:
            advice = (
                f"With --quantization {quantization} they take {smaller / GIB:.1f} GiB. Use that or a smaller model"
            )
    if device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[1]:
        advice += ", raise --gpu-memory-utilization, or stop what else uses the GPU's memory"
    raise StartupError(
        f"The weights of {config.model} take {needed / GIB:.1f} GiB, and only {max(available, 0) / GIB:.1f} GiB "
        f"is available on {device}. {advice}."
    )


def _stored_bytes(folder: Path) -> int:
    """0 if unknown. An index comes with the small files."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return int(json.loads((folder / "model.safetensors.index.json").read_bytes())["metadata"]["total_size"])
    return sum(path.stat().st_size for path in folder.glob("*.safetensors") if path.is_file())


def weight_bytes(config: EngineConfig, dtype: torch.dtype) -> int:
    """Of the text model and its drafter, from the config alone; 0 if that fails, for the real load to say why."""
    config = replace(config, load_format="dummy", language_model_only=True)
    logging.disable(logging.WARNING)  # the real load says it all again
    try:
        return _bytes_in(load(config, torch.device("meta"), dtype), {})
    except StartupError:
        return 0
    finally:
        logging.disable(logging.NOTSET)


def _bytes_in(thing: object, seen: dict[int, object]) -> int:
    thing = thing.untyped_storage() if isinstance(thing, torch.Tensor) else thing
    if id(thing) in seen:
        return 0
    seen[id(thing)] = thing
    match thing:
        case torch.UntypedStorage():
            return thing.nbytes()
        case Weight():  # only the real weights say whether zero points are kept
            parts: list[object] = [thing.words, thing.row_scales, thing.group_scales]
        case list() | tuple():
            parts = list(thing)
        case dict():
            parts = list(thing.values())
        case FunctionType():
            parts = [cell.cell_contents for cell in thing.__closure__ or ()]
        case _ if type(thing).__module__.startswith("paceline"):
            parts = list(getattr(thing, "__dict__", {}).values())
        case _:
            return 0
    return sum(_bytes_in(part, seen) for part in parts)
