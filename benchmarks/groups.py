"""The rows of the benchmark, group by group. A row makes its input only when it is run."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import flashnms
from benchmarks import checks, heads, peers
from benchmarks.checks import array
from benchmarks.hard_scenes import HARD, rotated_aerial
from benchmarks.measure import Call, Skip, Trial
from benchmarks.workloads import LARGE, SCENES, SUITE, Scene, head

IOU = 0.5
REAL = sorted((Path(__file__).parent / "real").glob("*.npz"))


@dataclass
class Setup:
    device: str = "cpu"
    quick: bool = False
    peer_limit: int = 100_000
    files: Sequence[Path] = ()


@dataclass
class Row:
    """Rows of one group with the same ``series`` differ in size alone."""

    name: str
    series: str
    boxes: int
    trial: Callable[[], Trial]


def load_npz(path: Path) -> tuple[Scene, float]:
    """The candidates in a file, and its IoU threshold. Raises ValueError if it is not usable."""
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("there is no such .npz file")
        with np.load(path) as file:
            if not {"boxes", "scores"} <= set(file):
                raise ValueError(f"it needs the arrays boxes and scores, but has {list(file)}")
            boxes, scores = file["boxes"], file["scores"]
            idxs = file.get("idxs", np.zeros(scores.shape, np.int64))
            threshold = float(np.asarray(file.get("iou_threshold", IOU)).item())
        n = len(np.atleast_1d(boxes))
        if n == 0 or (boxes.shape, scores.shape, idxs.shape) != ((n, 4), (n,), (n,)):
            raise ValueError(
                "boxes, scores and idxs must be [N, 4], [N] and [N] with N > 0, "
                f"but are {list(boxes.shape)}, {list(scores.shape)} and {list(idxs.shape)}"
            )
        if not 0 < threshold < 1:
            raise ValueError(f"iou_threshold must be between 0 and 1, but is {threshold}")
        # torchvision needs one float dtype for both, and small labels for its coordinate trick.
        real = np.float32 if np.result_type(boxes, scores) in (np.float16, np.float32) else float
        parts = boxes.astype(real), scores.astype(real), np.unique(idxs, return_inverse=True)[1]
    except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot use {path}: {error}") from error
    return (torch.tensor(parts[0]), torch.tensor(parts[1]), torch.tensor(parts[2])), threshold


def our_nms(scene: Scene, threshold: float = IOU, **options: Any) -> Call:
    """The call that a user would make: ``nms`` for one class, and ``batched_nms`` otherwise."""
    if peers.has_classes(scene):
        return Call(partial(flashnms.batched_nms, *scene, threshold, **options))
    return Call(partial(flashnms.nms, *scene[:2], threshold, **options))


def _nms(setup: Setup, scene: Scene, threshold: float = IOU, tree_limit: int = 0) -> Trial:
    def peer(name: str) -> Call:
        limit = max(setup.peer_limit, tree_limit if name in peers.TREE_PEERS else 0)
        if len(scene[0]) > limit:
            raise Skip(f"too slow above {limit:,} boxes")
        return peers.NMS_PEERS[name](scene, threshold)

    # CUDA compares in float32, as torchvision's does.
    single = setup.device == "cuda" and scene[0].dtype == torch.float32
    check = partial(checks.check_nms, scene, float(np.float32(threshold)) if single else threshold)
    names = [name for name in peers.NMS_PEERS if name != "host-unwrap" or setup.device == "cuda"]
    return Trial(our_nms(scene, threshold), check, {name: partial(peer, name) for name in names})


def _large(setup: Setup, scene: Scene, tree_limit: int = 0) -> Trial:
    trial = _nms(setup, scene, IOU, tree_limit)
    trial.rivals["sort"] = lambda: Call(partial(torch.sort, scene[1], descending=True), None)
    return trial


def _alone(setup: Setup, scene: Scene) -> Trial:
    return replace(_nms(setup, scene), rivals={})


def _to(device: str, scene: Scene) -> Scene:
    return scene[0].to(device), scene[1].to(device), scene[2].to(device)


def _row(
    setup: Setup,
    scene: str,
    n: int,
    classes: int = 1,
    trial: Callable[[Setup, Scene], Trial] = _nms,
    variant: str = "",
) -> Row:
    make = {**SCENES, **HARD, "rotated": rotated_aerial}[scene]
    ending = (f", {classes:,} classes" if classes > 1 else "") + (variant and f", {variant}")
    name = f"{scene} {n:,}{ending}"
    return Row(name, scene + ending, n, lambda: trial(setup, _to(setup.device, make(n, classes))))


def file_row(setup: Setup, path: Path) -> Row:
    scene, threshold = load_npz(path)
    return Row(
        path.stem,
        path.stem,
        len(scene[0]),
        lambda: _nms(setup, _to(setup.device, scene), threshold),
    )


def _head_row(setup: Setup, setting: str, candidates: int = 8_400) -> Row:
    name = f"head(32{f', {candidates}' * (candidates < 8_400)}), {setting}"
    return Row(
        name,
        name,
        32 * 8_400,
        lambda: heads.trial(head(32, candidates).to(setup.device), setting),
    )


def suite(setup: Setup) -> Iterator[Row]:
    return (_row(setup, *row) for row in SUITE)


def real(setup: Setup) -> Iterator[Row]:
    def first_300() -> Trial:
        scene = _to(setup.device, load_npz(Path(__file__).parent / "real/mtcnn_oneclass.npz")[0])
        whole = our_nms(scene)

        def check(answer: torch.Tensor) -> None:
            checks.check_nms(scene, IOU, keep := whole.run())
            checks.require(torch.equal(answer, keep[:300]), "they are not the first 300")

        rivals = {"our nms": lambda: replace(whole, read=None)}
        return Trial(our_nms(scene, max_output=300), check, rivals)

    yield from (_row(setup, "photo", 30, classes) for classes in (1, 80))
    yield from sorted((file_row(setup, path) for path in REAL), key=lambda row: row.boxes)
    yield Row("mtcnn_oneclass, first 300", "first 300", 40_784, first_300)


def own(setup: Setup) -> Iterator[Row]:
    return (replace(file_row(setup, path), name=str(path)) for path in setup.files)


def sweep(setup: Setup) -> Iterator[Row]:
    return (_row(setup, "photo", n) for n in (100, 300, 1_000, 3_000, 10_000, 30_000, 100_000))


def large(setup: Setup) -> Iterator[Row]:
    rows = [("aerial", 100_000, 1), ("aerial", 1_000_000, 1)]
    if not setup.quick:
        rows += [("aerial", 1_000, 1), ("aerial", 10_000, 1), *LARGE]
    # The R-trees go further on aerial alone: lsnms is quadratic on chain, and overflows its stack.
    with_trees = partial(_large, tree_limit=1_000_000)
    yield from (_row(setup, *row, with_trees) for row in sorted(set(rows)) if row[0] == "aerial")
    for scene, n, classes in (row for row in rows if row[0] != "aerial"):
        yield _row(setup, scene, n // 10, classes, _alone)
        yield _row(setup, scene, n, classes, _large)


def hard(setup: Setup) -> Iterator[Row]:
    sizes = (10_000, 100_000, 1_000_000, 10_000_000)[: 3 if setup.quick else 4]
    return (_row(setup, scene, n, 1, _alone) for scene in HARD for n in sizes)


def threads(setup: Setup) -> Iterator[Row]:
    def on_two(make: Callable[[], Trial]) -> Trial:
        trial = make()
        rivals = {"one thread": lambda: trial.ours}
        return Trial(replace(trial.ours, threads=2), trial.check, rivals, turns=9)

    sizes = [("photo", 100, 80), ("photo", 1_000, 1), ("photo", 10_000, 80), ("photo", 30_000, 80)]
    sizes += [("aerial", 100_000, 15), ("aerial", 1_000_000, 1), ("aerial", 1_000_000, 15)]
    for row in [*(_row(setup, *size) for size in sizes), _head_row(setup, "validation")]:
        yield replace(row, trial=partial(on_two, row.trial))


def postprocess(setup: Setup) -> Iterator[Row]:
    yield _head_row(setup, "predict", 135)
    yield _head_row(setup, "predict")
    yield _head_row(setup, "validation")


def _greedy_variant(variant: str, setup: Setup, scene: Scene) -> Trial:
    arguments = *scene[:2], IOU
    rivals = {"our nms": lambda: replace(our_nms(scene), read=None)}
    if variant == "ios":
        check = partial(checks.check_nms, scene, IOU, metric="ios")
        return Trial(our_nms(scene, metric="ios"), check, rivals)
    if variant == "assign":
        call = Call(partial(flashnms.nms_assign, *arguments), lambda keeper: array(keeper.unique()))
        return Trial(call, partial(checks.check_assign, scene, IOU), rivals)
    mode = variant.removeprefix("merge ")
    call = Call(partial(flashnms.nms_merge, *arguments, mode=mode), lambda out: array(out[0]))
    return Trial(call, partial(checks.check_merge, scene, IOU, mode), rivals)


def _rotated(setup: Setup, scene: Scene) -> Trial:
    def mmcv() -> Call:
        if len(scene[0]) > 1_500:
            raise Skip("too slow above 1,500 rotated boxes")
        return peers.mmcv("nms_rotated", *scene[:2], IOU)

    call = Call(partial(flashnms.nms_rotated, *scene[:2], IOU))
    return Trial(call, partial(checks.check_nms, scene, IOU), {"mmcv": mmcv})


def _soft(method: str, setup: Setup, scene: Scene) -> Trial:
    call = Call(partial(flashnms.soft_nms, *scene[:2], method=method), lambda out: array(out[0]))
    mmcv = partial(peers.mmcv, "soft_nms", *scene[:2], 0.3, 0.5, 0.001, method)
    return Trial(call, partial(checks.check_soft, scene, method), {"mmcv": mmcv})


def variants(setup: Setup) -> Iterator[Row]:
    yield _row(setup, "aerial", 100_000, 1, partial(_greedy_variant, "ios"), "ios")
    for variant in ("assign", "merge union", "merge weighted"):
        for scene, n in ("photo", 10_000), ("aerial", 100_000):
            yield _row(setup, scene, n, 1, partial(_greedy_variant, variant), variant)
    yield from (_row(setup, "rotated", n, 1, _rotated) for n in (1_500, 100_000, 1_000_000))
    for method in ("gaussian", "linear"):
        yield _row(setup, "photo", 10_000, 1, partial(_soft, method), f"soft {method}")


GROUPS: dict[str, Callable[[Setup], Iterator[Row]]] = {
    group.__name__: group
    for group in (suite, real, own, sweep, large, hard, threads, postprocess, variants)
}
