"""Times the CUDA code on both sides of each size in csrc/cuda/tuning.h, and prints tables."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import flashnms
from benchmarks.workloads import SCENES
from flashnms import _native
from tuning import tuned

Call = Callable[[], object]
Rows = list[tuple[str, Call]]
Columns = dict[str, dict[str, Any]]


def microseconds(call: Call) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + 0.05
    while len(times) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:])


def singles(*scenes: tuple[str, int], max_output: int | None = None) -> Rows:
    rows: Rows = []
    for name, n in scenes:
        boxes, scores, _ = (each.cuda() for each in SCENES[name](n))
        rows.append((f"{name} {n:,}", partial(flashnms.nms, boxes, scores, 0.5, max_output)))
    return rows


def batches(name: str, *shapes: tuple[int, int, int]) -> Rows:
    rows: Rows = []
    for images, n, limit in shapes:
        boxes, scores, _ = (each.cuda().expand(images, *each.shape) for each in SCENES[name](n))
        call = partial(flashnms.nms_padded, boxes, scores, 0.5, limit)
        rows.append((f"{images} x {name} {n:,}, keeping {limit}", call))
    return rows


def paths(*names: str) -> Columns:
    return {name: {"path": name} for name in (*names, "automatic")}


def values(name: str, *sizes: int) -> Columns:
    return {str(size): {name: size} for size in sizes}


def tables() -> Iterator[tuple[str, Rows, Columns]]:
    small = singles(*(("photo", n) for n in (128, 256, 384, 512, 1024)))
    yield "block_boxes", small, paths("block", "dense")
    middling = [(name, n) for name in ("photo", "scatter") for n in (2048, 4096, 8192, 16_384)]
    yield "dense_boxes", singles(*middling), paths("dense", "waves")
    yield "dense_boxes, keeping 300", singles(*middling, max_output=300), paths("dense", "waves")
    outputs = ((images, 20_000, k) for images in (2, 16) for k in (512, 1024, 2048, 4096))
    yield "block_output", batches("aerial", *outputs), paths("block", "waves")
    scans = ((images, n, 300) for images in (2, 8) for n in (16_384, 65_536, 262_144))
    yield "block_scan", batches("pile", *scans), paths("block", "waves")
    large = singles(("photo", 30_000), ("chain", 30_000), ("aerial", 200_000), ("aerial", 10**6))
    yield "wave_mask", large, values("wave_mask", 512, 1024, 2048, 4096)
    yield "wave_boxes", large, values("wave_boxes", 32_768, 131_072, 2**20)
    yield "sort_chunk", small[-1:] + large, values("sort_chunk", 512, 1024, 2048)


def main() -> None:
    for title, rows, columns in tables():
        print(f"\n| {title} (microseconds) | {' | '.join(columns)} |")
        print("|---" * (1 + len(columns)) + "|")
        for label, call in rows:
            cells = []
            for settings in columns.values():
                with tuned(_native.cuda, **settings):
                    cells.append(f"{microseconds(call):.0f}")
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
