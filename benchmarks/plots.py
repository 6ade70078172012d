"""Log-log plots of saved runs. This is the only part of the benchmark that needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers import NMS_PEERS
from benchmarks.results import Record, Run, rows_of, seconds

COLOURS = {"flashnms": "black", "sort": "silver"}
COLOURS |= {name: f"C{place}" for place, name in enumerate(NMS_PEERS)}


def _contenders(axes: Axes, rows: list[Record], over: str | None = None, suffix: str = "") -> None:
    """A line for each: its milliseconds, or its speed over another's."""
    for name in dict.fromkeys(name for row in rows for name in row["results"]):
        points = [
            (row["boxes"], base / time if over else time * 1e3)
            for row in rows
            if (time := seconds(row, name)) and (base := seconds(row, over or name))
        ]
        if points and not (suffix and name == "flashnms"):
            width, style = 2.5 if name == "flashnms" else 1.2, "o--" if suffix else "o-"
            x, y = zip(*points, strict=True)
            axes.loglog(x, y, style, ms=3, lw=width, color=COLOURS[name], label=name + suffix)


def draw(run: Run, folder: Path, others: Sequence[Run] = ()) -> None:
    """``others`` add the peers that were timed in another environment."""
    titles = {
        "time": ("Photo scene, one class", "milliseconds"),
        "speedup": ("Speed over torchvision's per-class loop", "times as fast"),
        "growth": ("Aerial scene, one class", "milliseconds"),
        "hard": ("flashnms on inputs that defeat simple grids", "milliseconds"),
    }
    figures = {name: Figure((8, 4.5), layout="constrained") for name in titles}
    axes = {name: figure.subplots() for name, figure in figures.items()}

    _contenders(axes["time"], rows_of(run, "sweep"))
    for other in others:
        suffix = f" (torch {other['versions']['torch']})"
        _contenders(axes["time"], rows_of(other, "sweep"), suffix=suffix)
    _contenders(axes["speedup"], rows_of(run, "sweep"), over="tv-loop")
    _contenders(axes["growth"], [row for row in rows_of(run, "large") if row["series"] == "aerial"])
    hard = [row for row in rows_of(run, "hard") if seconds(row)]
    for place, series in enumerate(dict.fromkeys(row["series"] for row in hard)):
        rows = [row for row in hard if row["series"] == series]
        times = [row["results"]["flashnms"]["seconds"] * 1e3 for row in rows]
        sizes, colour = [row["boxes"] for row in rows], colormaps["tab20"](place)
        axes["hard"].loglog(sizes, times, "o-", ms=3, color=colour, label=series)

    device = run["hardware"]["gpu"] or f"{run['hardware']['cpu']}, one thread"
    for name, (title, unit) in titles.items():
        path = folder / f"{name}.png"
        path.unlink(missing_ok=True)  # An earlier run's plot must not pass for this one's.
        if axes[name].lines:
            axes[name].set(title=f"{title} ({device})", xlabel="boxes", ylabel=unit)
            axes[name].grid(alpha=0.3)
            figures[name].legend(loc="outside right center", frameon=False)
            figures[name].savefig(path, dpi=110)
