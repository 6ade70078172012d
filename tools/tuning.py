"""Changes the sizes at which the CUDA code switches its method, for tests and measurements."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

PATHS = {"automatic": 0, "block": 1, "dense": 2, "waves": 3}


@contextlib.contextmanager
def tuned(library: Any, path: str = "automatic", **sizes: int) -> Iterator[None]:
    """`library` is the CUDA library or the emulator's. See csrc/cuda/tuning.h for the sizes."""
    tune = library.flashnms_cuda_tune
    tune.restype, tune.argtypes = ctypes.c_int64, [ctypes.c_char_p, ctypes.c_int64]
    with contextlib.ExitStack() as undo:
        for name, value in {"path": PATHS[path], **sizes}.items():
            before = tune(name.encode(), value)
            if before < 0:
                raise ValueError(f"{name} cannot be {value}")
            undo.callback(tune, name.encode(), before)
        yield
