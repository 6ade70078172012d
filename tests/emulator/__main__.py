"""Prints the table of counted work in docs/cuda.md: `make counts`."""

import emulator
from benchmarks.hard_scenes import ALL_SCENES

ROWS = [
    ("photo", 100, 80),
    ("photo", 1_000, 80),
    ("photo", 30_000, 1),
    ("photo", 30_000, 80),
    ("photo", 30_000, 1203),
    ("scatter", 30_000, 1),
    *((scene, 200_000, 1) for scene in ("aerial", "pile", "chain", "tied", "tied_grid")),
    ("aerial", 1_000_000, 1),
]
COLUMNS = [
    "Scene",
    "Boxes",
    "Classes",
    "Kept",
    "Path",
    "Launches",
    "Pair tests a box",
    "Grid barriers",
    "Block barriers",
    "Workspace bytes a box",
]

print(f"| {' | '.join(COLUMNS)} |\n|---{'|--:' * (len(COLUMNS) - 1)}|")
for scene, n, classes in ROWS:
    with emulator.machine(multiprocessors=132):
        kept = len(emulator.batched_nms(*ALL_SCENES[scene](n, classes), 0.5))
    counts = emulator.counters()
    print(
        f"| {scene} | {n:,} | {classes:,} | {kept:,} | {emulator.last_path()} "
        f"| {counts['launches']} | {counts['pair_tests'] / n:,.0f} | {counts['grid_barriers']} "
        f"| {counts['block_barriers']:,} | {counts['workspace_bytes'] / n:.0f} |",
        flush=True,
    )
