"""The shapes and dtypes of the operators' results, for torch.compile, torch.export and meta."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _devices, _shapes


def arithmetic(tensor: Tensor) -> torch.dtype:
    """The dtype in which the operators compute with a tensor's numbers, and return them."""
    single = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.float32 if single else torch.float64


def _fake(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__.removeprefix("_")

    def checked(*arguments: Any) -> Any:
        _shapes.check(name, arguments)
        _shapes.check_placement(name, arguments)
        # Compiled code calls the operator directly, so this is where its GPU is checked.
        if arguments[0].is_cuda:
            _devices.require_gpu(arguments[0].device.index)
        return function(*arguments)

    torch.library.register_fake(f"flashnms::{name}", checked)
    return function


def _indices(boxes: Tensor, *shape: Any) -> Tensor:
    return boxes.new_empty(shape, dtype=torch.int64)


def _kept(boxes: Tensor) -> Tensor:
    return _indices(boxes, torch.library.get_ctx().new_dynamic_size())


@_fake
def _nms(boxes: Tensor, *_: Any) -> Tensor:
    return _kept(boxes)


@_fake
def _nms_rotated(boxes: Tensor, *_: Any) -> Tensor:
    return _kept(boxes)


@_fake
def _nms_assign(boxes: Tensor, *_: Any) -> Tensor:
    return _indices(boxes, boxes.shape[0])


@_fake
def _nms_merge(boxes: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    keep = _kept(boxes)
    return keep, boxes.new_empty((keep.shape[0], 4), dtype=arithmetic(boxes))


@_fake
def _soft_nms(boxes: Tensor, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    keep = _kept(boxes)
    return keep, scores.new_empty(keep.shape, dtype=arithmetic(scores))


@_fake
def _nms_padded(
    boxes: Tensor, scores: Tensor, idxs: Any, iou_threshold: float, max_output: int, *_: Any
) -> tuple[Tensor, Tensor]:
    batch = boxes.shape[:-2]
    return _indices(boxes, *batch, max_output), _indices(boxes, *batch)


@_fake
def _postprocess(
    boxes: Tensor, scores: Tensor, iou_threshold: float, floor: Any, max_output: int, *_: Any
) -> tuple[Tensor, ...]:
    slots = (boxes.shape[0], max_output)
    return (
        boxes.new_empty((*slots, 4), dtype=arithmetic(boxes)),
        scores.new_empty(slots, dtype=arithmetic(scores)),
        _indices(boxes, *slots),
        _indices(boxes, *slots),
        _indices(boxes, boxes.shape[0]),
    )
