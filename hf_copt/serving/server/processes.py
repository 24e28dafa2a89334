"""`vllm serve`, with an engine that outlasts the replies under way. Run it with `python -m`.

systemd and Ctrl-C signal every process of a server. vLLM's engine would then refuse new requests, and a reply of CopT's
takes several. So each API process holds a lock until it has drained, and the other processes take no notice of a signal
until then. vLLM signals them again afterwards.
"""

import fcntl
import multiprocessing
import os
import signal
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import IO, Any

_LOCKS = "HF_COPT_LOCKS"  # the environment variable with the folder of the locks
_STOPS = (signal.SIGTERM, signal.SIGINT)

_set_handler = signal.signal


def hold_engine() -> IO[bytes]:
    """Keep signals from the engine until the returned file is closed, or this process ends."""
    folder = os.environ.get(_LOCKS)  # `vllm serve` has none, if it is started with the plugin by hand
    lock = Path(folder, str(os.getpid())).open("wb") if folder else tempfile.TemporaryFile()  # noqa: SIM115
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def _is_held() -> bool:
    for path in Path(os.environ[_LOCKS]).glob("*"):
        try:
            with suppress(FileNotFoundError), path.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _handle_unless_held(handler: Any, number: int, frame: FrameType | None) -> None:
    if _is_held():
        return
    if callable(handler):
        handler(number, frame)
    else:
        _set_handler(number, handler)
        signal.raise_signal(number)


def _set_patient_handler(number: int, handler: Any) -> Any:
    return _set_handler(number, partial(_handle_unless_held, handler) if number in _STOPS else handler)


# Each process that vLLM spawns imports this module first, under that name.
if __name__ == "__mp_main__" and not multiprocessing.current_process().name.startswith("ApiServer"):
    signal.signal = _set_patient_handler  # type: ignore[assignment]
    for stop in _STOPS:
        signal.signal(stop, signal.getsignal(stop))
elif __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    with tempfile.TemporaryDirectory(prefix="hf-copt-") as folder:
        os.environ[_LOCKS] = folder
        main()
