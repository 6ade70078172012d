"""Changes the sizes at which the CUDA code switches its method, on a GPU or in the emulator."""

import contextlib
import ctypes

from flashnms import _native

PATHS = {"automatic": 0, "block": 1, "dense": 2, "waves": 3}


def library_of(backend_name):
    if backend_name == "cuda":
        return _native.cuda
    import emulator

    return emulator.library


@contextlib.contextmanager
def tuned(backend_name, path="automatic", **sizes):
    """The names of `sizes` are those in csrc/cuda/tuning.h."""
    tune = library_of(backend_name).flashnms_cuda_tune
    tune.restype, tune.argtypes = ctypes.c_int64, [ctypes.c_char_p, ctypes.c_int64]
    with contextlib.ExitStack() as undo:
        for name, value in {"path": PATHS[path], **sizes}.items():
            before = tune(name.encode(), value)
            if before < 0:
                raise ValueError(f"{name} cannot be {value}")
            undo.callback(tune, name.encode(), before)
        yield


def last_path(backend_name):
    return library_of(backend_name).flashnms_cuda_last_path().decode()
