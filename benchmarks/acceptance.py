"""Tokens a round for a chain, a tree, and a tree with lookup, on chat, code and editing prompts.

python benchmarks/acceptance.py [MODEL DRAFTER] [--depth 5] [--nodes 32] [--max-tokens 80]

Replies are greedy, so every row of the table is about the same text. No timing is involved.
"""

import argparse

import torch
from msgspec.structs import replace

from paceline.engine.config import EngineConfig, Speculation
from paceline.engine.loading import load, select_device
from paceline.engine.startup import assemble
from paceline.server.check_draft import measure, requests_for
from paceline.server.settings import ServerSettings

FUNCTION = """def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    return {"total": total, "largest": largest, "count": len(orders)}
"""
PARAGRAPH = (
    "The harbour comittee met on Tuesday to discuss the new ferry timetable. Several residents complained that the "
    "last boat leaves to early for anyone who works in town. The chair promised to raise the matter with the operator "
    "and to report back in March, when the budget for the breakwater will also be decided."
)
RECORD = (
    '{"name": "orchard", "version": "2.4.1", "port": 8143, "owners": ["Imogen Vale", "Tomas Rieder"], '
    '"retries": 3, "log_level": "debug", "regions": ["eu-north", "ap-south"]}'
)
PROMPTS = {
    "chat": [
        "Explain why the sky is blue to a curious ten-year-old.",
        "I have three days in Lisbon. What should I see?",
        "What are some good habits for sleeping better?",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a JavaScript class for a queue with enqueue, dequeue and size.",
        "Write a Python script that counts the words in a file and prints the ten most common.",
    ],
    "editing": [
        f"Rename the variable total to revenue, and show the whole function.\n\n```python\n{FUNCTION}```",
        f"Fix the spelling mistakes in this text and change nothing else.\n\n{PARAGRAPH}",
        f"Change the port to 9000 and show the whole JSON.\n\n{RECORD}",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("drafter", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--nodes", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=80)
    args = parser.parse_args()

    chain = Speculation(model=args.drafter, num_speculative_tokens=args.depth, tree_nodes=0, lookup=False)
    shapes = {
        "chain": chain,
        "tree": replace(chain, tree_nodes=args.nodes),
        "tree with lookup": replace(chain, tree_nodes=args.nodes, lookup=True),
    }
    config = EngineConfig(model=args.model, speculation=chain, max_num_seqs=4, max_model_len=256 + args.max_tokens)
    settings = ServerSettings(engine=config)
    requests = [requests_for(settings, questions, args.max_tokens) for questions in PROMPTS.values()]
    loaded = load(config, *select_device(config))
    print(f"| | {' | '.join(PROMPTS)} |\n|{'---|' * (len(PROMPTS) + 1)}")
    for name, speculation in shapes.items():
        engine = assemble(replace(config, speculation=speculation), loaded)[0]
        print(f"| {name} |", *(f"{measure(engine, some).length:.2f} |" for some in requests), flush=True)
        del engine  # its cache makes room for the next


if __name__ == "__main__":
    with torch.no_grad():
        main()
