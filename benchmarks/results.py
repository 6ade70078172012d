"""The saved form of a run, and the comparison of two runs. docs/benchmarks.md gives the format."""

import contextlib
import datetime
import json
import os
import platform
import re
import statistics
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import flashnms
from flashnms import _native

FORMAT = 1
PACKAGES = "numpy torchvision mmcv lsnms powerboxes opencv-python opencv-python-headless"
PACKAGES += " onnxruntime ultralytics"
OURS = ("flashnms", "our nms", "one thread")  # These speed up and slow down with flashnms.

Run = dict[str, Any]
Record = dict[str, Any]  # One of a run's rows.


def new_run(device: str, quick: bool) -> Run:
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    hardware = {
        "cpu": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "instruction_set": _native.cpu.flashnms_cpu_isa().decode(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
    }
    versions = {"flashnms": flashnms.__version__, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    for package in PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format": FORMAT,
        "date": datetime.date.today().isoformat(),
        "device": device,
        "quick": quick,
        "complete": False,
        "hardware": hardware,
        "versions": versions,
        "rows": [],
    }


def save(run: Run, path: Path) -> None:
    """One line for each row, so that a saved run is short and its changes can be read."""
    rows = ",\n".join(f"    {json.dumps(row)}" for row in run["rows"])
    head = json.dumps({key: value for key, value in run.items() if key != "rows"}, indent=2)
    path.write_text(f'{head[:-2]},\n  "rows": [\n{rows}\n  ]\n}}\n')


def load(path: Path) -> Run:
    try:
        run = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    found = run.get("format") if isinstance(run, dict) else None
    if found != FORMAT:
        raise ValueError(f"{path} has format {found}, but this benchmark reads format {FORMAT}")
    if absent := {"date", "device", "quick", "complete", "hardware", "versions", "rows"} - set(run):
        raise ValueError(f"{path} lacks {', '.join(sorted(absent))}")
    return run


def rows_of(run: Run, group: str) -> list[Record]:
    return [row for row in run["rows"] if row["group"] == group]


def seconds(row: Record, name: str = "flashnms") -> float | None:
    return row["results"].get(name, {}).get("seconds")


def factor(row: Record, rival: str) -> float | None:
    """How many times as fast as the rival flashnms is."""
    ours, theirs = seconds(row), seconds(row, rival)
    return theirs / ours if ours and theirs else None


def bytes_a_box(row: Record) -> float | None:
    peak = row["results"]["flashnms"].get("peak_bytes")
    return None if peak is None else peak / row["boxes"]


def growth(rows: list[Record], row: Record) -> float | None:
    """The row's time over that of a tenth of the boxes."""
    for other in rows:
        if other["series"] == row["series"] and other["boxes"] * 10 == row["boxes"]:
            before, after = seconds(other), seconds(row)
            return after / before if before and after else None
    return None


def compare(old: Run, new: Run, tolerance: float) -> tuple[list[str], list[str]]:
    """A summary, and the slowdowns. Times count only as ratios to a peer in their own run.

    A row may lose ``tolerance``, and a group's geometric mean, which is less noisy, half of that.
    """
    earlier = {(row["group"], row["name"]): row for row in old["rows"]}
    changes: dict[str, list[float]] = {}
    slower = []
    for row in new["rows"]:
        before = earlier.get((row["group"], row["name"]), {"results": {}})
        for peer in (name for name in row["results"] if name not in OURS):
            if (was := factor(before, peer)) and (now := factor(row, peer)):
                changes.setdefault(row["group"], []).append(was / now)
                if was / now > 1 + tolerance:
                    slower.append(f"{row['name']}: {now:.3g} times {peer}, and was {was:.3g}")
                break
    summary = []
    for group, ratios in changes.items():
        mean = statistics.geometric_mean(ratios)
        counted = f"{len(ratios)} of {len(rows_of(new, group))} rows compared"
        summary.append(f"{group}: {mean:.2f} times the old time, relative to the peer ({counted})")
        if mean > 1 + tolerance / 2 and len(ratios) > 1:
            slower.append(f"{group} as a whole: {mean:.2f} times the old time")
    return summary, slower
