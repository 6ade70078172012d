"""Exact, fast non-maximum suppression for PyTorch."""

from . import _fake, _onnx  # noqa: F401  (they register with torch)
from ._batch import Detections, nms_padded, postprocess, unpad
from ._greedy import batched_nms, nms
from ._patch import patch, unpatch
from ._variants import nms_assign, nms_merge, nms_rotated, soft_nms

__version__ = "0.1.0"

__all__ = [
    "Detections",
    "batched_nms",
    "nms",
    "nms_assign",
    "nms_merge",
    "nms_padded",
    "nms_rotated",
    "patch",
    "postprocess",
    "soft_nms",
    "unpad",
    "unpatch",
]
