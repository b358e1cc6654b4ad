"""Time runner's evaluators beside torchmetrics, and print a Markdown table.

A pass is reset, an update for each batch, and compute. Both sides get the same batches, take turns,
and must give the same values. Times are medians of CPU time on one thread.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchmetrics import MetricCollection, classification, text

from runner.evaluators import ClassificationError, CTCEditDistance, PrecisionRecall

Pass = Callable[[], dict[str, float]]
Case = tuple[str, Pass, Pass]


def passing(metrics: list[Any], batches: list[Any], feed: Callable[[Any, Any], None]) -> Pass:
    def run() -> dict[str, float]:
        for metric in metrics:
            metric.reset()
        for batch in batches:
            for metric in metrics:
                feed(metric, batch)
        return {key: float(value) for metric in metrics for key, value in metric.compute().items()}

    return run


def feed_all(metric: Any, batch: Any) -> None:
    metric.update(*batch)


def classification_cases(count: int, size: int, classes: int) -> Iterator[Case]:
    batches = []
    for _ in range(count):
        labels = torch.randint(classes, (size,))
        scores = torch.randn(size, classes) + 3 * torch.nn.functional.one_hot(labels, classes)
        batches.append((scores, labels))
    ours = [ClassificationError(), ClassificationError(top_k=5), PrecisionRecall()]
    for checks in (True, False):
        shared: dict[str, Any] = {"num_classes": classes, "validate_args": checks}
        theirs = MetricCollection(
            {
                "accuracy": classification.MulticlassAccuracy(average="micro", **shared),
                "top5_accuracy": classification.MulticlassAccuracy(
                    top_k=5, average="micro", **shared
                ),
                "macro_precision": classification.MulticlassPrecision(**shared),
                "macro_recall": classification.MulticlassRecall(**shared),
                "macro_f1": classification.MulticlassF1Score(**shared),
            }
        )
        title = f"Accuracy, top-5, macro P/R/F1; {classes} classes, batch {size}"
        title += "" if checks else "; torchmetrics with `validate_args=False`"
        yield title, passing(ours, batches, feed_all), passing([theirs], batches, feed_all)


def as_text(tokens: list[int]) -> str:
    return "".join(chr(96 + token) for token in tokens if token)


def decode(scores: torch.Tensor) -> list[str]:
    return [as_text(path.unique_consecutive().tolist()) for path in scores.argmax(2)]


def ctc_cases(count: int, length: int, size: int = 32, classes: int = 28) -> Iterator[Case]:
    """Two frames a token, with one frame in twenty wrong."""
    batches = []
    for _ in range(count):
        targets = torch.randint(1, classes, (size, length))
        path = torch.stack((targets, torch.zeros_like(targets)), 2).flatten(1)
        path = path.where(torch.rand(path.shape) > 0.05, torch.randint(classes, path.shape))
        scores = torch.rand(*path.shape, classes) + torch.nn.functional.one_hot(path, classes)
        batches.append((scores, targets))
    references = [[as_text(row) for row in targets.tolist()] for _, targets in batches]
    undecoded = [(batch[0], texts) for batch, texts in zip(batches, references, strict=True)]
    decoded = [(decode(scores), texts) for scores, texts in undecoded]

    ours = passing([CTCEditDistance()], batches, feed_all)
    theirs = [MetricCollection({"token_error_rate": text.CharErrorRate()})]
    title = f"CTC edit distance; {length} tokens, batch {size}"
    yield title, ours, passing(theirs, undecoded, lambda m, b: m.update(decode(b[0]), b[1]))
    yield f"{title}; torchmetrics given decoded text", ours, passing(theirs, decoded, feed_all)


def measure(case: Case, count: int, repeats: int) -> str:
    title, ours, theirs = case
    values = ours()
    for name, expected in theirs().items():
        if not math.isclose(values[name], expected, rel_tol=1e-4):
            raise SystemExit(
                f"{title}: {name} is {values[name]}, but torchmetrics gives {expected}"
            )
    times: dict[Pass, list[float]] = {ours: [], theirs: []}
    for repeat in range(repeats):
        for side in (ours, theirs) if repeat % 2 else (theirs, ours):
            start = time.process_time()
            side()
            times[side].append((time.process_time() - start) / count * 1e6)
    mine, other = (statistics.median(times[side]) for side in (ours, theirs))
    return f"| {title} | {mine:,.0f} | {other:,.0f} | {other / mine:.1f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--batches", type=int, default=200, help="a pass; a tenth of it for CTC")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    many, few = arguments.batches, max(arguments.batches // 10, 1)
    groups = [
        (many, classification_cases(many, size=32, classes=10)),
        (many, classification_cases(many, size=256, classes=100)),
        *((few, ctc_cases(few, length)) for length in (10, 40, 100)),
    ]
    print("| Workload | runner, µs a batch | torchmetrics, µs a batch | Ratio |")
    print("|---|---:|---:|---:|")
    with torch.no_grad():
        for count, cases in groups:
            for case in cases:
                print(measure(case, count, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
