"""From settings to an engine that has generated a token: load, compile, size the cache, capture graphs."""

import bisect
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch

from paceline.engine import hub, memory, self_check
from paceline.engine.budget import NodeBudget
from paceline.engine.cache.pages import PagePool, slab_bytes
from paceline.engine.cache.sequence import most_pages, pages_for
from paceline.engine.config import EngineConfig
from paceline.engine.errors import StartupError
from paceline.engine.grammar import RuleBook
from paceline.engine.loading import Loaded, load, select_device
from paceline.engine.loop import Engine
from paceline.engine.memory import GIB
from paceline.engine.padding import GRAPHED_CONTEXT
from paceline.engine.protocol import Ready, Report, Sampling, Submit
from paceline.engine.runner import Runner
from paceline.engine.scheduler import LEAST_STEP, Scheduler
from paceline.engine.slots import Slots
from paceline.engine.step import Shape, Step
from paceline.engine.transfer import Moment
from paceline.engine.vision.encoder import Encoder
from paceline.kernels import runtime
from paceline.kernels.limits import MAX_NODES, PAGE_TOKENS

logger = logging.getLogger(__name__)

TREE_WIDTHS = (1, 4, 8, 16, 32)
HOST_CACHE_BYTES = 4 * GIB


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
    room = max(longest, _step_tokens(config, loaded.encoder), GRAPHED_CONTEXT) + LEAST_STEP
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
    slabs = _cache_bytes(config, runner, budget, caches.device) // slab_bytes(caches.groups)
    pool = PagePool(caches.groups, max(slabs, 1))
    cache_tokens = _longest_sequence(pool, max(LEAST_STEP, loaded.encoder.longest_whole if loaded.encoder else 0))
    longest = _fit_length(config, longest, cache_tokens)
    caches.allocate(slabs)
    logger.info(
        "The cache takes %.1f GiB; requests may have %d tokens.", slabs * slab_bytes(caches.groups) / GIB, longest
    )
    if runner.graphs:
        with _phase("Capturing graphs"):
            _capture(runner, budget, caches.device)

    scheduler = Scheduler(config, pool, budget, loaded.drafter.cache_rows if loaded.drafter else 0)
    rules = RuleBook(hub.fetch(config.tokenizer) if config.tokenizer else loaded.folder, model.vocab_size)
    rules.warm()
    engine = Engine(scheduler, runner, budget, rules)
    _generate_once(engine, longest)
    return engine, Ready(
        max_model_len=longest,
        vocab_size=model.vocab_size,
        page_tokens=PAGE_TOKENS,
        cache_tokens=cache_tokens,
        takes_images=loaded.encoder is not None,
    )


def _step_tokens(config: EngineConfig, encoder: Encoder | None) -> int:
    """An image that must stay whole gets a step even if it is past the budget."""
    return max(config.max_num_batched_tokens, encoder.longest_whole if encoder else 0)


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


def compile_kernels(step: Step, budget: NodeBudget, embedding: torch.Tensor, load: bool = True) -> list[Any]:
    """Every variant that a request can need, so that none compiles while one waits."""
    rounds = {*budget.shapes(), *((count, 1) for count in budget.counts)}
    shapes = [Shape(count, width, masked=(count, width) == (1, 1)) for count, width in rounds] + [Shape(1)]
    chunk_rows = [1 << power for power in range(3, 10)] + [1024, 2048, 4096]
    shapes += [Shape(0, 1, False, 1, rows, rows) for rows in chunk_rows]
    shapes += [Shape(0, 1, False, 1, 8, 8, context=1 << power) for power in range(10, 21)]
    with runtime.compiling(load) as kernels:
        for shape in shapes:
            step.rehearse(shape)
        for rows in chunk_rows[:5]:
            list(step.rank_prompt(embedding.new_empty(rows, embedding.shape[1]), 0, 0))
    return kernels


def _cache_bytes(config: EngineConfig, runner: Runner, budget: NodeBudget, device: torch.device) -> int:
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    if device.type == "cpu":
        return min(HOST_CACHE_BYTES, int(psutil.virtual_memory().available) // 2)

    step = runner.step

    def scratch(shape: Shape) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step.rehearse(shape)
        return torch.cuda.max_memory_allocated() - before

    # Graphs keep their scratch memory apart from that of steps with long chunks.
    widest = Shape(*max(budget.shapes(), key=lambda shape: (shape[0] * shape[1], shape[1])))
    tokens = _step_tokens(config, step.encoder)
    features, tower = step.encoder.measure(tokens) if step.encoder else (0, 0)
    chunked = scratch(widest._replace(chunks=1, chunk_rows=tokens, longest_chunk=tokens, context=tokens))
    needed = max(scratch(widest), scratch(runner.padding.largest)) + features + max(chunked, tower)
    torch.cuda.empty_cache()
    return memory.room(config, device) - needed


def _longest_sequence(pool: PagePool, step: int) -> int:
    def overflows(length: int) -> bool:
        return pool.slabs_for(most_pages(pool.groups, length + LEAST_STEP, step)) > pool.slabs

    return max(bisect.bisect_left(range(1 << 24), True, key=overflows) - 1, 0)


def _fit_length(config: EngineConfig, longest: int, cache_tokens: int) -> int:
    advice = "raise --gpu-memory-utilization or --kv-cache-memory-bytes, or use --kv-cache-dtype fp8"
    if cache_tokens < PAGE_TOKENS:
        raise StartupError(f"No memory is left for the cache: {advice}.")
    if config.max_model_len and cache_tokens < longest:
        raise StartupError(f"The cache cannot hold {longest} tokens. Use --max-model-len {cache_tokens}, or {advice}.")
    return min(longest, cache_tokens)


def _capture(runner: Runner, budget: NodeBudget, device: torch.device) -> None:
    """Captures and times every shape without chunks, largest first so that the rest reuse its memory."""
    assert runner.graphs
    runner.graphs.capture(runner.padding.largest)
    runner.step.inputs.zero_()
    timings = []
    for count, width in sorted(budget.shapes(), key=lambda shape: -shape[0] * shape[1]):
        runner.graphs.capture(Shape(count, width))
        list(runner.graphs.replay(Shape(count, width)))  # the first replay also uploads the graph
        began = Moment(device)
        list(runner.graphs.replay(Shape(count, width)))
        timings.append((count, width, began, Moment(device)))
    torch.cuda.synchronize()
    for count, width, began, ended in timings:
        budget.record_time(count, width, ended.seconds_since(began))


def _generate_once(engine: Engine, longest: int) -> None:
    def check(report: Report) -> None:
        for output in report.outputs:
            if output.error:
                raise StartupError(f"The warm-up request failed. {output.error}")

    sampling = Sampling(max_tokens=min(3, longest - 1), temperature=1.0, repetition_penalty=1.1, logprobs=1)
    engine.handle(Submit(id=-1, prompt=list(range(min(8, longest - sampling.max_tokens))), sampling=sampling))
    while not engine.idle:
        engine.step(check)
