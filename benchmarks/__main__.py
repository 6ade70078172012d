"""Times flashnms beside its peers, after checking every answer. See docs/benchmarks.md."""

import argparse
import importlib.util
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import results, tables
from benchmarks.checks import WrongAnswer
from benchmarks.groups import GROUPS, Row, Setup
from benchmarks.measure import Bench
from benchmarks.peers import PEERS
from benchmarks.results import Record, Run

QUICK_GROUPS = ("suite", "large", "postprocess", "variants")
PATIENCE = 60  # Seconds. A series that grows towards a longer call than this ends there.


def parser() -> argparse.ArgumentParser:
    cli = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, groups = cli.add_argument, [group for group in GROUPS if group != "own"]
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--groups", nargs="+", choices=groups, metavar="GROUP", help=", ".join(groups))
    add("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER", help=", ".join(PEERS))
    add("--npz", nargs="+", type=Path, default=[], metavar="FILE", help="time your own candidates")
    add("--quick", action="store_true", help=f"short timings of {', '.join(QUICK_GROUPS)}")
    add("--peer-limit", type=int, metavar="BOXES", help="the most that a peer is given")
    add("--out", type=Path, default=Path("out/bench"), metavar="DIR", help="default: %(default)s")
    add("--load", type=Path, metavar="RUN.json", help="report a saved run, and time nothing")
    add("--compare", type=Path, metavar="OLD.json", help="fail on a slowdown relative to the peer")
    add("--tolerance", type=float, default=0.25, help="for --compare (default: %(default)s)")
    return cli


def plan(options: argparse.Namespace) -> list[tuple[str, Row]]:
    cuda = options.device == "cuda"
    if cuda and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch sees none")
    if cuda and "threads" in (options.groups or ()):
        raise ValueError("the threads group is for --device cpu")
    usual = QUICK_GROUPS if options.quick else [g for g in GROUPS if not cuda or g != "threads"]
    chosen = {"own", *(options.groups or (() if options.npz else usual))}
    setup = Setup(options.device, options.quick, files=options.npz)
    if options.peer_limit is not None:
        setup.peer_limit = options.peer_limit
    elif options.quick and not cuda:
        setup.peer_limit = 30_000
    return [(name, row) for name, rows in GROUPS.items() if name in chosen for row in rows(setup)]


def _out_of_reach(done: list[Record], row: Row) -> bool:
    smaller = [r for r in done if r["series"] == row.series and r["boxes"] * 10 == row.boxes]
    return any(
        (results.seconds(r) or PATIENCE) * (results.growth(done, r) or 10) > PATIENCE
        for r in smaller
    )


def measure(options: argparse.Namespace, rows: list[tuple[str, Row]]) -> Run:
    """The run is saved after every row, so that one cut short leaves what it had."""
    run = results.new_run(options.device, options.quick)
    bench, start = Bench(options.device, 0.05 if options.quick else 0.2), time.monotonic()
    torch.set_num_threads(1)
    for done, (group, row) in enumerate(rows):
        progress = f"[{done + 1}/{len(rows)}, {time.monotonic() - start:.0f} s] {group}: {row.name}"
        print(progress, file=sys.stderr, flush=True)
        record: Record = {"group": group, "name": row.name, "series": row.series}
        record |= {"boxes": row.boxes, "kept": None, "path": None}
        try:
            if _out_of_reach(results.rows_of(run, group), row):
                record["results"] = {"flashnms": {"note": f"skipped: would take over {PATIENCE} s"}}
            else:
                trial = row.trial()
                for unwanted in set(PEERS) - set(options.peers):
                    trial.rivals.pop(unwanted, None)
                record |= bench.row(row.name, row.boxes, trial)
        except (MemoryError, torch.OutOfMemoryError):
            record["results"] = {"flashnms": {"note": "out of memory"}}
        run["rows"].append(record)
        run["complete"] = done + 1 == len(rows)
        results.save(run, options.out / "results.json")
    return run


def present(run: Run, folder: Path) -> None:
    text = tables.report(run)
    print(f"\n{text}")
    (folder / "report.md").write_text(text)
    if importlib.util.find_spec("matplotlib") is None:
        print("Plots are skipped: matplotlib is not installed. Draw them later with --load.")
    else:
        from benchmarks import plots

        plots.draw(run, folder)
    print(f"In {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 for a wrong answer or a slowdown. Bad usage exits with 2."""
    cli = parser()
    options = cli.parse_args(arguments)
    try:
        if not options.tolerance >= 0:
            raise ValueError(f"--tolerance must be 0 or more, but is {options.tolerance}")
        old = options.compare and results.load(options.compare)
        saved = options.load and results.load(options.load)
        device = saved["device"] if saved else options.device
        if old and old["device"] != device:
            raise ValueError(f"cannot compare a run on {old['device']} with one on {device}")
        rows = [] if saved else plan(options)
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        cli.error(str(error))

    try:
        run = saved or measure(options, rows)
    except WrongAnswer as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    present(run, options.out)
    if not old:
        return 0
    summary, slower = results.compare(old, run, options.tolerance)
    if not summary:
        cli.error(f"this run and {options.compare} share no row that has a timed peer")
    print("", *summary, *(f"SLOWER: {line}" for line in slower), sep="\n")
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main())
