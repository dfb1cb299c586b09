"""Before serving, checks each kernel in use against its torch version on this GPU, and remembers a pass."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

import torch
import triton

from paceline import __version__
from paceline.engine.config import EngineConfig
from paceline.engine.errors import StartupError
from paceline.engine.loading import Loaded
from paceline.engine.self_check.examiner import Examiner
from paceline.engine.self_check.exercise import Exercise
from paceline.kernels import runtime

logger = logging.getLogger(__name__)

ATTEMPTS = 3
"""A near-tie may be broken either way once. A fault shows again on other inputs."""


class Mismatch(Exception):
    pass


def ensure(config: EngineConfig, loaded: Loaded, widths: list[int], compile_kernels: Callable[[], list[Any]]) -> None:
    """Leaves the runtime on the fast kernels if they compile and pass, and otherwise on the portable ones."""

    def fault() -> str | None:
        try:
            kernels = copy_context().run(compile_kernels)  # after a failure, Triton 3.6 leaves its mode in the context
            _check_once(config, loaded, widths, _receipt(kernels, loaded.caches.device))
        except torch.OutOfMemoryError:
            raise
        except Mismatch as error:
            return str(error)
        except Exception as error:
            logger.exception("A kernel could not be compiled or run.")
            return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
        return None

    if fast := fault():
        logger.warning("The fast kernels failed their check on this GPU (%s). Trying the portable ones.", fast)
        runtime.use(runtime.gpu().portable)
        if portable := fault():
            raise StartupError(
                f"The kernels do not work on this GPU with torch {torch.__version__} and Triton {triton.__version__}: "
                f"{portable}. Try other versions of those or of the driver; --dtype float32 uses no kernels."
            )
        logger.warning("Serving with the portable kernels, which are slower.")


def _receipt(kernels: list[Any], device: torch.device) -> Path:
    """A compiled kernel's hash covers its source, its shapes, its target and Triton's version."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    facts = card, runtime.gpu(), __version__, torch.__version__, sorted(kernel.hash for kernel in kernels)
    return Path(triton.knobs.cache.dir) / "paceline-checked" / hashlib.sha256(repr(facts).encode()).hexdigest()


def _check_once(config: EngineConfig, loaded: Loaded, widths: list[int], receipt: Path) -> None:
    if receipt.exists():
        return
    began = time.perf_counter()
    try:
        examiner = examine(config, loaded, widths)
    except torch.OutOfMemoryError:
        logger.warning("Too little memory is free to check the kernels.")
        return
    finally:
        loaded.caches.tables.zero_()
        torch.cuda.empty_cache()  # or the next allocation would pin the check's memory
        loaded.caches.allocate(1)
    if examiner.disputed:
        raise Mismatch("; ".join(dict.fromkeys(examiner.disputed.values())))
    logger.info("%d kernels agree with torch; checking took %.1f s.", len(examiner.passed), time.perf_counter() - began)
    with suppress(OSError):  # a read-only cache only means checking again
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text("".join(f"{line}\n" for line in examiner.findings))


def examine(config: EngineConfig, loaded: Loaded, widths: list[int]) -> Examiner:
    """Overwrites the cache and its tables."""
    exercise = Exercise(config, loaded, widths)
    examiner = Examiner(exercise.most_written, exercise.generator)
    try:
        with runtime.inspecting(examiner):
            for _ in range(ATTEMPTS):
                exercise.run()
                if not examiner.disputed:
                    break
    except torch.OutOfMemoryError:
        if not examiner.disputed:  # a fault that was already found stands
            raise
    return examiner
