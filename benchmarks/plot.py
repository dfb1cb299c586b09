"""Draws docs/performance.svg from the first table of docs/performance.md. Needs matplotlib."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def ratios() -> dict[str, dict[str, float]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|---"), PAGE.read_text().splitlines())
    models: dict[str, dict[str, float]] = {}
    for line in list(itertools.takewhile(bool, lines))[1:]:
        model, figure, _, _, ratio = (cell.strip() for cell in line.split("|")[1:6])
        figures = models.setdefault(model or list(models)[-1], {})
        if ratio:
            figures[figure.removesuffix(", tok/s").removeprefix("ms a ")] = float(ratio)
    return models


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "paceline"})
    picture, axes = plt.subplots(figsize=(8, 7), layout="constrained")
    labels: list[str] = []
    for model, figures in ratios().items():
        bars = axes.barh(range(len(labels), len(labels) + len(figures)), list(figures.values()), label=model)
        axes.bar_label(bars, fmt="%.2f", padding=2)
        labels += figures
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="speed as a multiple of vLLM 0.36's", xlim=(0, 2.25), ylim=(len(labels) - 0.3, -0.7))
    axes.axvline(1, color="black", linewidth=0.8)
    picture.legend(loc="outside upper center", ncols=3)
    picture.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
