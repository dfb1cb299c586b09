"""Does before serving what would otherwise keep a request waiting."""

from typing import Any

import torch

from paceline.engine.budget import NodeBudget
from paceline.engine.errors import StartupError
from paceline.engine.loop import Engine
from paceline.engine.protocol import Report, Sampling, Submit
from paceline.engine.runner import Runner
from paceline.engine.step import Shape, Step
from paceline.engine.transfer import Moment
from paceline.kernels import runtime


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


def capture_graphs(runner: Runner, budget: NodeBudget, device: torch.device) -> None:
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


def generate_once(engine: Engine, longest: int) -> None:
    def check(report: Report) -> None:
        for output in report.outputs:
            if output.error:
                raise StartupError(f"The warm-up request failed. {output.error}")

    sampling = Sampling(max_tokens=min(3, longest - 1), temperature=1.0, repetition_penalty=1.1, logprobs=1)
    engine.handle(Submit(id=-1, prompt=list(range(min(8, longest - sampling.max_tokens))), sampling=sampling))
    while not engine.idle:
        engine.step(check)
