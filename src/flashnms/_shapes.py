"""The operators' shape and device checks, for tensors that the native code does not see first.

Those are fake and meta tensors, and arguments that would have to be copied. Sizes may be symbolic.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ._native import TENSOR_ARGUMENTS

Shape = Sequence[Any]


def _require_shape(name: str, shape: Shape, expected: Shape, wording: str) -> None:
    """None in `expected` stands for any size."""

    def message() -> str:
        return f"flashnms: {name} must have shape {wording}, got {list(shape)}"

    if len(shape) != len(expected):
        raise RuntimeError(message())
    for size, wanted in zip(shape, expected, strict=True):
        # `_check` can defer a symbolic comparison to run time, but it imports sympy.
        if wanted is not None and (equal := size == wanted) is not True:
            torch._check(equal, message)


def _require_beside(name: str, tensor: Any, expected: Shape, boxes: Any) -> None:
    if tensor is not None:
        wording = f"{list(expected)} to match boxes {list(boxes.shape)}"
        _require_shape(name, tensor.shape, expected, wording)


def _require_fewer_than_2_31(sizes: Shape) -> None:
    """Symbolic sizes are left to the call itself: a bound would narrow an exported program."""
    if all(type(size) is int for size in sizes) and math.prod(sizes) >= 2**31:
        raise RuntimeError(
            f"flashnms: one call takes fewer than 2^31 candidates, got {list(sizes)}"
        )


def _check_candidates(name: str, boxes: Any, scores: Any, idxs: Any) -> None:
    width, padded = 5 if name == "nms_rotated" else 4, name == "nms_padded"
    expected = [None, None, 4] if padded and boxes.ndim == 3 else [None, width]
    wording = "[N, 4] or [B, N, 4]" if padded else f"[N, {width}]"
    _require_shape("boxes", boxes.shape, expected, wording)
    _require_fewer_than_2_31(boxes.shape[:-1])
    _require_beside("scores", scores, boxes.shape[:-1], boxes)
    _require_beside("idxs", idxs, boxes.shape[:-1], boxes)


def _check_head(boxes: Any, scores: Any, multi_label: bool) -> None:
    expected = [None, None, None, 4] if boxes.ndim == 4 else [None, None, 4]
    _require_shape("boxes", boxes.shape, expected, "[B, A, 4] or [B, A, C, 4]")
    wording = f"[B, A, C] to match boxes {list(boxes.shape)}"
    _require_shape("scores", scores.shape, [*boxes.shape[:-1], None][:3], wording)
    _require_fewer_than_2_31(scores.shape[1:])
    _require_fewer_than_2_31(scores.shape if multi_label else scores.shape[:2])


def check(name: str, arguments: Sequence[Any]) -> None:
    """Checks the arguments of the operator `name`, given in the order of its schema."""
    boxes, scores, idxs = arguments[:3]
    if name == "postprocess":
        return _check_head(boxes, scores, multi_label=arguments[7])
    _check_candidates(name, boxes, scores, idxs)
    if name == "nms_padded" and (num_valid := arguments[7]) is not None:
        one_image_in_a_list = boxes.ndim == 2 and num_valid.ndim == 1
        expected = [1] if one_image_in_a_list else boxes.shape[:-2]
        _require_beside("num_valid", num_valid, expected, boxes)


def check_placement(name: str, arguments: Sequence[Any]) -> None:
    """Checks that the operator's tensors are dense and on one device."""
    device = arguments[0].device
    for position, label in TENSOR_ARGUMENTS[name].items():
        if (tensor := arguments[position]) is None:
            continue
        if tensor.layout != torch.strided:
            raise RuntimeError(f"flashnms: {label} must be a dense tensor, got {tensor.layout}")
        if tensor.device != device:
            raise RuntimeError(
                f"flashnms: {label} must be on the device of boxes, {device}, got {tensor.device}"
            )
