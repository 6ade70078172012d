"""Rewrites the marked sections of docs/benchmarks.md, and its plots, from two saved runs."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import plots, results, tables
from benchmarks.results import Run
from benchmarks.targets import targets

SECTION = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PLOTS = {"sweep": ("time", "speedup"), "large": ("growth",), "hard": ("hard",)}


def _without_mmcv(run: Run) -> Run:
    rows = [
        row | {"results": {name: r for name, r in row["results"].items() if name != "mmcv"}}
        for row in run["rows"]
    ]
    return run | {"rows": rows}


def _mmcv_section(run: Run) -> str:
    rows = [row for row in run["rows"] if results.seconds(row, "mmcv") and row["group"] != "sweep"]
    groups = dict.fromkeys(row["group"] for row in rows)
    parts = [tables.group_table(run | {"rows": rows}, group) for group in groups]
    return "\n\n".join([tables.machine(run), *parts, tables.notes(run)]).strip()


def sections(run: Run, mmcv: Run) -> dict[str, str]:
    from_mmcv = {t.label: t for t in targets(mmcv) if t.label.endswith("mmcv")}
    listed = [from_mmcv.get(t.label, t) for t in targets(run)]
    texts = {
        "machine": f"{tables.machine(run)}\n\n{tables.LEGEND}",
        "targets": tables.target_table(listed),
        "mmcv": _mmcv_section(mmcv),
        "notes": tables.notes(_without_mmcv(run)),
    }
    for group in {row["group"] for row in run["rows"]}:
        pictures = [f"![{name}](benchmarks/{name}.png)" for name in PLOTS.get(group, ())]
        texts[group] = "\n\n".join([tables.group_table(run, group), *pictures])
    return texts


def publish(run: Run, mmcv: Run, docs: Path) -> None:
    page = docs / "benchmarks.md"
    text, texts = page.read_text(), sections(run, mmcv)
    if absent := [name for _, name, _ in SECTION.findall(text) if name not in texts]:
        raise ValueError(f"the main run lacks the groups {', '.join(absent)}")
    if any(each["quick"] or not each["complete"] for each in (run, mmcv)):
        raise ValueError("a quick or unfinished run is not for publishing")
    if not any(results.seconds(row, "mmcv") for row in mmcv["rows"]):
        raise ValueError("the second run did not time mmcv")
    folder = docs / "benchmarks"
    folder.mkdir(exist_ok=True)
    plots.draw(run, folder, [mmcv])
    results.save(run, folder / "results.json")
    results.save(mmcv, folder / "mmcv.json")
    page.write_text(SECTION.sub(lambda m: f"{m[1]}\n{texts[m[2]]}\n\n{m[3]}", text))


def main(arguments: Sequence[str] | None = None) -> None:
    cli = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    cli.add_argument("run", type=Path, help="results.json of a full run")
    cli.add_argument("mmcv", type=Path, help="results.json of the run beside mmcv")
    cli.add_argument("--docs", type=Path, default=Path(__file__).parent.parent / "docs")
    options = cli.parse_args(arguments)
    try:
        publish(results.load(options.run), results.load(options.mmcv), options.docs)
    except (OSError, ValueError) as error:
        cli.error(str(error))


if __name__ == "__main__":
    main()
