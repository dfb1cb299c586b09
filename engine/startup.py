"""From settings to an engine that has generated a token: load, compile, size the cache, capture graphs."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from paceline.engine import hub, memory, self_check
from paceline.engine.budget import NodeBudget
from paceline.engine.cache.pages import PagePool, slab_bytes
from paceline.engine.cache.sequence import pages_for
from paceline.engine.capacity import cache_bytes, fit_length, longest_sequence, step_tokens
from paceline.engine.config import EngineConfig
from paceline.engine.errors import StartupError
from paceline.engine.grammar import RuleBook
from paceline.engine.loading import Loaded, load, select_device
from paceline.engine.loop import Engine
from paceline.engine.memory import GIB
from paceline.engine.padding import GRAPHED_CONTEXT
from paceline.engine.protocol import Ready
from paceline.engine.runner import Runner
from paceline.engine.scheduler import LEAST_STEP, Scheduler
from paceline.engine.slots import Slots
from paceline.engine.step import Step
from paceline.engine.warmup import capture_graphs, compile_kernels, generate_once
from paceline.kernels import runtime
from paceline.kernels.limits import MAX_NODES, PAGE_TOKENS

logger = logging.getLogger(__name__)

TREE_WIDTHS = (1, 4, 8, 16, 32)


@contextmanager
def _phase(name: str) -> Iterator[None]:
    logger.info("%s...", name)
    began = time.perf_counter()
    yield
    logger.info("%s took %.1f s.", name, time.perf_counter() - began)


def start(config: EngineConfig) -> tuple[Engine, Ready]:
    device, dtype = select_device(config)
    try:
        with _phase(f"Loading {config.model} on {device}"):
            memory.refuse_if_too_large(config, device, dtype)
            loaded = load(config, device, dtype)
        with _phase("Warming up"):
            return assemble(config, loaded)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "The model does not fit in the GPU's free memory. Use a quantized checkpoint or --quantization nvfp4, "
            "or lower --max-num-batched-tokens and --max-num-seqs."
        ) from error


def make_step(config: EngineConfig, loaded: Loaded, longest: int) -> tuple[Step, NodeBudget]:
    """Its cache has room for padding alone."""
    budget = NodeBudget(_widths(config, loaded), config.max_num_seqs, loaded.drafter is not None)
    room = max(longest, step_tokens(config, loaded.encoder), GRAPHED_CONTEXT) + LEAST_STEP
    loaded.caches.create_tables(budget.max_rounds + 1, pages_for(room))
    loaded.caches.allocate(1)
    shifted = loaded.encoder is not None and loaded.encoder.grid_positions
    slots = Slots(budget.max_rounds + 1, room, loaded.model.vocab_size, loaded.caches.device, shifted)
    most_rows = max(count * width for count, width in budget.shapes())
    return Step(config, loaded, slots, budget.max_rounds, most_rows), budget


def assemble(config: EngineConfig, loaded: Loaded) -> tuple[Engine, Ready]:
    model, caches = loaded.model, loaded.caches
    longest = config.max_model_len or model.max_length
    if longest > model.max_length and not config.allow_long_max_model_len:
        raise StartupError(
            f"--max-model-len {longest} is past the model's {model.max_length} tokens. Lower it, or set "
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go past what the model was trained for."
        )
    step, budget = make_step(config, loaded, longest)
    runner = Runner(step, caches, budget)
    if runtime.uses_triton():
        with _phase("Compiling kernels"):
            compile_all = partial(compile_kernels, step, budget, model.embedding)
            self_check.ensure(config, loaded, _widths(config, loaded), compile_all)
    if runner.graphs:
        runner.padding.measure(step, caches.device)
    slabs = cache_bytes(config, runner, budget, caches.device) // slab_bytes(caches.groups)
    pool = PagePool(caches.groups, max(slabs, 1))
    cache_tokens = longest_sequence(pool, max(LEAST_STEP, loaded.encoder.longest_whole if loaded.encoder else 0))
    longest = fit_length(config, longest, cache_tokens)
    caches.allocate(slabs)
    logger.info(
        "The cache takes %.1f GiB; requests may have %d tokens.", slabs * slab_bytes(caches.groups) / GIB, longest
    )
    if runner.graphs:
        with _phase("Capturing graphs"):
            capture_graphs(runner, budget, caches.device)

    scheduler = Scheduler(config, pool, budget, loaded.drafter.cache_rows if loaded.drafter else 0)
    rules = RuleBook(hub.fetch(config.tokenizer) if config.tokenizer else loaded.folder, model.vocab_size)
    rules.warm()
    engine = Engine(scheduler, runner, budget, rules)
    generate_once(engine, longest)
    return engine, Ready(
        max_model_len=longest,
        vocab_size=model.vocab_size,
        page_tokens=PAGE_TOKENS,
        cache_tokens=cache_tokens,
        takes_images=loaded.encoder is not None,
    )


def _widths(config: EngineConfig, loaded: Loaded) -> list[int]:
    speculation = config.speculation
    if speculation is None or not (loaded.drafter or speculation.lookup or speculation.method == "ngram"):
        return [1]
    # A round is never wider than a window, so that every node's ancestors are inside it.
    widest = min(MAX_NODES, *(group.window or MAX_NODES for group in loaded.caches.groups if not group.snapshots))
    depth = loaded.drafter.depth if loaded.drafter else speculation.num_speculative_tokens
    if speculation.tree_nodes:
        return [min(speculation.tree_nodes, widest)]
    if speculation.tree_nodes == 0 and speculation.num_speculative_tokens and depth:
        return [min(depth + 1, widest)]
    if depth and (speculation.tree_nodes == 0 or not loaded.drafter):
        widest = min(depth + 1, widest)
    return sorted({min(width, widest) for width in TREE_WIDTHS})
