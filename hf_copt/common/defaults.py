"""Defaults that both a command's help and its work need. They are apart, so that the help imports no torch."""

from hf_copt.core.config import DEFAULT_RUNNING_ROWS

DEFAULT_MAX_NEW_TOKENS = 2048
# By back end. vLLM schedules a batch itself, and needs many prompts to keep an accelerator busy.
DEFAULT_BATCH_SIZES = {"transformers": DEFAULT_RUNNING_ROWS, "vllm": 1024}
DEFAULT_MAX_RISK = 0.02
DEFAULT_CONFIDENCE = 0.95
COSTS = ("tokens", "seconds")  # those that a calibration can minimise
DEFAULT_WINDOW_SIZE = 512  # of a document that `ask` reads
DTYPES = ("auto", "float32", "bfloat16", "float16")
