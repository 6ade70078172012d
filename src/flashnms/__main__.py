"""`python -m flashnms`: says what is installed, and tests it on every device."""

import argparse
import math
import platform
import sys
from collections.abc import Callable, Iterator

import numpy as np
import torch

import flashnms
from flashnms import _devices, _native

# Sizes that take different paths, on both devices.
SIZES = (30, 1_000, 20_000, 200_000)


def _checks(size: int, device: str) -> Iterator[tuple[str, Callable[[], torch.Tensor], list[int]]]:
    """Scenes whose answers follow from their layout: (name, call, the indices expected).

    Boxes come in pairs, on a grid. Within a pair the IoU is 9/11, and the second box is better.
    """
    index = torch.arange(size)
    pair, side = index // 2, math.isqrt(size)
    corner = torch.stack([20 * (pair % side) + index % 2, 20 * (pair // side)], 1).float()
    boxes, scores = torch.cat([corner, corner + 10], 1).to(device), (index + 1.0).to(device)
    turned = torch.cat([corner, torch.tensor([10, 10, math.pi / 2]).expand(size, 3)], 1).to(device)
    everything, better = list(range(size - 1, -1, -1)), list(range(size - 1, 0, -2))
    pair_class, own_class = (pair % 7).to(device), (index % 2).to(device)

    yield "nms", lambda: flashnms.nms(boxes, scores, 0.5), better
    yield "batched_nms", lambda: flashnms.batched_nms(boxes, scores, pair_class, 0.5), better
    yield "batched_nms", lambda: flashnms.batched_nms(boxes, scores, own_class, 0.5), everything
    yield "nms_padded", lambda: flashnms.nms_padded(boxes, scores, 0.5, 10)[0], better[:10]
    yield "nms_assign", lambda: flashnms.nms_assign(boxes, scores, 0.5), (index | 1).tolist()
    yield "nms_merge", lambda: flashnms.nms_merge(boxes, scores, 0.5)[0], better
    yield "nms_rotated", lambda: flashnms.nms_rotated(turned, scores, 0.5), better
    yield "soft_nms", lambda: flashnms.soft_nms(boxes, scores, max_output=5)[0], better[:5]
    head = boxes[None], scores[None, :, None]
    yield "postprocess", lambda: flashnms.postprocess(*head, max_output=10).indices[0], better[:10]


def self_test(device: str) -> str | None:
    """The first failure, if any."""
    where = "making the inputs"
    try:
        for size in SIZES:
            for name, run, expected in _checks(size, device):
                where = f"{name} on {size:,} boxes"
                if run().tolist() != expected:
                    return f"{where} gave a wrong answer"
    except Exception as error:
        return f"{where} raised {type(error).__name__}: {error}"
    return None


def _describe_gpu(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    code = _devices.code_for((major, minor))
    if code is None:
        match = "no code was built for it"
    elif code.startswith("sm_"):
        match = f"runs the machine code for {code}"
    else:
        match = f"only PTX matches ({code}), which the driver must compile"
    return f"{torch.cuda.get_device_name(index)} (sm_{major}{minor}): {match}"


def main() -> int:
    argparse.ArgumentParser("python -m flashnms", description=__doc__).parse_args()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    print(f"flashnms {flashnms.__version__} in {_native.FOLDER}")
    print(f"torch {torch.__version__}, numpy {np.__version__}, Python {platform.python_version()}")
    isa = _native.cpu.flashnms_cpu_isa().decode()
    print(f"CPU: {platform.machine()}, instruction set {isa}, threads {torch.get_num_threads()}")
    built = " ".join(_devices.architectures())
    print(f"CUDA: built for {built}" if built else f"CUDA: {_native.cuda_absence}")
    for index in gpus:
        print(f"cuda:{index}: {_describe_gpu(index)}")
    if not gpus:
        print("GPUs: torch sees none")

    failed = False
    for device in ("cpu", *(f"cuda:{index}" for index in gpus)):
        failure = self_test(device)
        print(f"self-test on {device}: {f'FAILED: {failure}' if failure else 'passed'}", flush=True)
        failed |= failure is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
