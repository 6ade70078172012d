"""The project's speed and memory targets, each as a ratio within one run."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.results import Record, Run, bytes_a_box, factor, growth, rows_of
from benchmarks.workloads import SUITE

OTHERS = ("lsnms", "powerboxes", "pb-rtree", "opencv", "onnxruntime")


@dataclass
class Target:
    """``value`` is None unless everything that the target covers was measured."""

    label: str
    value: float | None
    bound: float
    at_most: bool = False
    where: str = ""

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        met = self.value <= self.bound if self.at_most else self.value >= self.bound
        return "met" if met else "MISSED"


def _worst(
    label: str,
    rows: Sequence[Record],
    value: Callable[[Record], float | None],
    bound: float,
    at_most: bool = False,
) -> Iterator[Target]:
    known = [(v, row["name"]) for row in rows if (v := value(row)) is not None]
    if known and len(known) == len(rows):
        worst, where = max(known) if at_most else min(known)
        yield Target(label, worst, bound, at_most, where if len(rows) > 1 else "")
    elif rows:
        yield Target(label, None, bound, at_most)


def _faster(label: str, rows: Sequence[Record], rival: str, bound: float) -> Iterator[Target]:
    return _worst(f"{label}: speed over {rival}", rows, lambda row: factor(row, rival), bound)


def _within(label: str, rows: Sequence[Record], rival: str, bound: float) -> Iterator[Target]:
    def cost(row: Record) -> float | None:
        return 1 / speed if (speed := factor(row, rival)) else None

    return _worst(f"{label}: time over {rival}", rows, cost, bound, at_most=True)


def geomean(rows: Sequence[Record], rival: str) -> float | None:
    factors = [f for row in rows if (f := factor(row, rival))]
    return statistics.geometric_mean(factors) if factors and len(factors) == len(rows) else None


def _scaling(label: str, rows: list[Record], device: str) -> Iterator[Target]:
    def memory(row: Record) -> float | None:
        used, fixed = bytes_a_box(row), 2**26 / row["boxes"] if device == "cuda" else 0
        return None if used is None else max(used - fixed, 0)

    for n in (1_000_000, 10_000_000) if device == "cpu" else ():
        sized = [row for row in rows if row["boxes"] == n]
        title = f"{label}: growth from {n // 10:,} to {n:,}"
        yield from _worst(title, sized, lambda row: growth(rows, row), 20, at_most=True)
    big = [row for row in rows if row["boxes"] >= 100_000]
    title = f"{label}: peak bytes a box" + (" beyond 64 MiB" if device == "cuda" else "")
    yield from _worst(title, big, memory, 256, at_most=True)


def targets(run: Run) -> Iterator[Target]:
    """Those whose rows the run holds."""

    def pick(group: str, *words: str) -> list[Record]:
        return [row for row in rows_of(run, group) if any(word in row["name"] for word in words)]

    cpu, suite = run["device"] == "cpu", rows_of(run, "suite")
    if suite:
        label = "suite, geometric mean: speed over torchvision"
        mean = geomean(suite, "torchvision") if len(suite) == len(SUITE) else None
        yield Target(label, mean, 75 if cpu else 25)
    yield from _faster("suite, every row", suite, "torchvision", 2 if cpu else 1)
    for group in ("large", "hard"):
        yield from _scaling(group, rows_of(run, group), run["device"])
    yield from _scaling("rotated", pick("variants", "rotated"), run["device"])
    if not cpu:
        yield from _within("aerial 1,000,000", pick("large", "aerial 1,000,000"), "sort", 10)
        yield from _faster("head(32)", pick("postprocess", "head(32),"), "ultralytics", 10)
        return

    for peer in OTHERS:
        yield from _faster("suite, every row", suite, peer, 1)
    first_300 = pick("real", "first 300")
    real = [row for row in rows_of(run, "real") if row not in first_300]
    yield from _faster("real files and 30 boxes", real, "torchvision", 1)
    above = [row for row in real if row["boxes"] > 2_000]
    yield from _faster("real files above 2,000 boxes", above, "torchvision", 10)
    yield from _faster("first 300 of mtcnn_oneclass", first_300, "our nms", 3)

    mosaic = pick("threads", "aerial 1,000,000, 15")
    yield from _faster("two threads, aerial 1,000,000, 15 classes", mosaic, "one thread", 1.5)
    # Small inputs run the same code either way, so only noise sets the two apart.
    yield from _faster("two threads, small inputs", pick("threads", "photo"), "one thread", 0.95)

    for name, bound in ("head(32), predict", 8), ("head(32), validation", 100):
        yield from _faster(name, pick("postprocess", name), "ultralytics", bound)
    yield from _within("head(32, 135)", pick("postprocess", "135"), "sum", 2)

    yield from _within("ios", pick("variants", "ios"), "our nms", 5)
    yield from _within("assign and merge", pick("variants", "assign", "merge"), "our nms", 3)
    yield from _faster("rotated 1,500", pick("variants", "rotated 1,500"), "mmcv", 50)
    yield from _faster("soft, photo 10,000", pick("variants", "soft"), "mmcv", 5)
