"""Calls an operator from Python, with whatever the caller gave as tensors.

A small call is mostly overhead, so ordinary tensors reach the operator after a few type tests and
no other torch operation: on a GPU, each of those would be a launch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _devices, _shapes
from ._native import OPERATORS, TENSOR_ARGUMENTS

# The operators read every other real dtype in place, and see to quantized tensors themselves.
_FLOAT8 = frozenset(dtype for name, dtype in vars(torch).items() if name.startswith("float8_"))


def call_with_idxs(name: str, boxes: Any, scores: Any, idxs: Any, *options: Any) -> Any:
    """Like `call`, but `idxs` may be on any device."""
    if (
        type(boxes) is Tensor
        and type(scores) is Tensor
        and boxes.dtype not in _FLOAT8
        and scores.dtype not in _FLOAT8
        and (idxs is None or (type(idxs) is Tensor and idxs.dtype not in _FLOAT8))
        and (idxs is None or (idxs.is_cpu if boxes.is_cpu else idxs.device == boxes.device))
    ):
        return _run(name, (boxes, scores, idxs, *options))
    return call(name, boxes, scores, idxs, *options, move_idxs=True)


def call(name: str, *given: Any, move_idxs: bool = False) -> Any:
    """Takes the arguments of the operator `name` in order. NumPy boxes give NumPy results."""
    unreadable = []
    for position, label in TENSOR_ARGUMENTS[name].items():
        value = given[position]
        if isinstance(value, Tensor):
            if value.dtype in _FLOAT8:
                unreadable.append((position, label))
        elif isinstance(value, np.ndarray):
            unreadable.append((position, label))
        elif value is not None or label in ("boxes", "scores"):
            raise _wrong_type(label, value)
    move_idxs = move_idxs and given[2] is not None
    if not (unreadable or move_idxs):
        return _run(name, given)

    if not (is_compiling() or torch.jit.is_tracing()):
        _shapes.check(name, given)
    arguments = list(given)
    for position, label in unreadable:
        value = given[position]
        arguments[position] = (
            value.float() if isinstance(value, Tensor) else tensor_of(label, value)
        )
    if move_idxs and arguments[2].device != arguments[0].device:
        arguments[2] = arguments[2].to(arguments[0].device)
    result = _run(name, tuple(arguments))
    if isinstance(given[0], Tensor):
        return result
    return result.numpy() if isinstance(result, Tensor) else tuple(each.numpy() for each in result)


def _wrong_type(name: str, value: Any) -> TypeError:
    kind = type(value).__name__
    return TypeError(f"flashnms: {name} must be a tensor or a NumPy array, got {kind}")


def tensor_of(name: str, array: Any) -> Tensor:
    """A tensor as it is, or a NumPy array as one that shares its memory where torch can."""
    if isinstance(array, Tensor):
        return array
    if not isinstance(array, np.ndarray):
        raise _wrong_type(name, array)
    if is_compiling():
        return torch.from_numpy(array)
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind not in "biuf" or size > 8:
        raise RuntimeError(
            f"flashnms: {name} must have an integer, bool or 16- to 64-bit float dtype, "
            f"got {array.dtype}"
        )
    native = np.dtype(f"{kind}{size}")
    if (
        array.dtype.isnative
        and array.flags.writeable
        and array.flags.aligned
        and all(stride >= 0 and stride % size == 0 for stride in array.strides)
    ):
        # torch refuses aliases, such as ulonglong for uint64.
        return torch.from_numpy(np.asarray(array).view(native))
    return torch.from_numpy(np.array(array, native))


def _run(name: str, arguments: tuple[Any, ...]) -> Any:
    boxes = arguments[0]
    if boxes.is_cuda and not is_compiling() and boxes.get_device() not in _devices.ready_gpus:
        _devices.require_gpu(boxes.get_device())
    try:
        return OPERATORS[name](*arguments)
    except RuntimeError as error:
        # The stable ABI loses the type of a failed allocation's error.
        if "flashnms: out of memory" not in str(error):
            raise
        message = str(error)
    if boxes.is_cuda:
        _devices.raise_earlier_fault(boxes.get_device())
    raise torch.OutOfMemoryError(message)
