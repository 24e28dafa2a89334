"""Keep cuDNN out of the attention of passes on a growing cache.

On recent GPUs torch gives sdpa to cuDNN, which builds a plan for each new set of shapes and strides, and views of a
preallocated cache bring a new set at nearly every step. torch has only a switch for the whole process, so passes in
several threads share it: the first turns it off, and the last puts it back.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch.backends import cuda

_lock = threading.Lock()
_passes, _turned_off = 0, False


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    global _passes, _turned_off
    with _lock:
        _passes += 1
        # A caller who has left cuDNN as the only kernel that takes a mask means to use it.
        if cuda.cudnn_sdp_enabled() and (cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled()):
            cuda.enable_cudnn_sdp(False)
            _turned_off = True
    try:
        yield
    finally:
        with _lock:
            _passes -= 1
            if _turned_off and not _passes:
                cuda.enable_cudnn_sdp(True)
                _turned_off = False
