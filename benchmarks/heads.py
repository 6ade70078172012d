"""The rows that post-process a whole batch of a YOLO head's output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision.ops import batched_nms
from torchvision.ops.boxes import _batched_nms_vanilla

import flashnms
from benchmarks.checks import array, require
from benchmarks.measure import Call, Trial
from benchmarks.peers import ultralytics_nms

# ultralytics' defaults. The settings are a score threshold and multi_label.
IOU, MAX_OUTPUT, TOP_K = 0.7, 300, 30_000
SETTINGS = {"predict": (0.25, False), "validation": (0.001, True)}


def _image_by_image(
    head: torch.Tensor, setting: str, nms: Callable[..., Any]
) -> list[torch.Tensor]:
    """The usual glue around NMS. Each image gets rows of x1, y1, x2, y2, score and label."""
    floor, multi_label = SETTINGS[setting]
    images = []
    for image in head:
        if multi_label:
            anchors, labels = torch.where(floor < image[4:].T)
        else:
            best, labels = image[4:].max(dim=0)
            anchors = torch.where(best > floor)[0]
            labels = labels[anchors]
        scores, order = image[4 + labels, anchors].sort(descending=True, stable=True)
        scores, anchors, labels = scores[:TOP_K], anchors[order[:TOP_K]], labels[order[:TOP_K]]
        centre, size = image[:4, anchors].T.split(2, dim=1)
        boxes = torch.cat([centre - size / 2, centre + size / 2], dim=1)
        keep = nms(boxes, scores, labels, IOU).sort().values[:MAX_OUTPUT]
        images.append(torch.column_stack([boxes[keep], scores[keep], labels[keep]]))
    return images


def _rows(detections: Any) -> list[torch.Tensor]:
    return [torch.column_stack([d.boxes, d.scores, d.labels]) for d in flashnms.unpad(detections)]


def _ids(images: list[torch.Tensor]) -> np.ndarray:
    """A detection is known by its image, its label and the bits of its score."""
    return np.concatenate(
        [
            array(number << 48 | rows[:, 5].long() << 32 | rows[:, 4].view(torch.int32))
            for number, rows in enumerate(images)
        ]
    )


def trial(head: torch.Tensor, setting: str) -> Trial:
    floor, multi_label = SETTINGS[setting]

    def ours() -> Any:
        boxes, scores = head[:, :4].mT, head[:, 4:].mT
        return flashnms.postprocess(
            boxes, scores, IOU, floor, MAX_OUTPUT, TOP_K, "cxcywh", multi_label
        )

    def check(detections: Any) -> None:
        expected = _image_by_image(head.cpu(), setting, _batched_nms_vanilla)
        for number, (got, want) in enumerate(zip(_rows(detections), expected, strict=True)):
            require(torch.equal(got.cpu(), want), f"image {number} has wrong detections")

    def ultralytics() -> Call:
        nms, own = ultralytics_nms(), head.clone()
        options = {"multi_label": multi_label, "max_det": MAX_OUTPUT, "max_nms": TOP_K}
        return Call(lambda: nms(own, floor, IOU, max_time_img=float("inf"), **options), _ids)

    rivals = {
        "ultralytics": ultralytics,
        "torchvision": lambda: Call(lambda: _image_by_image(head, setting, batched_nms), _ids),
        "sum": lambda: Call(head.sum, None),
    }
    return Trial(Call(ours, lambda detections: _ids(_rows(detections))), check, rivals)
