"""What `return_dict_in_generate=True` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from transformers.generation.utils import GenerateDecoderOnlyOutput

from hf_copt.core.trace import CoptTrace, Window


@dataclass
class CoptOutput(GenerateDecoderOnlyOutput):
    """`sequences`, with what happened in each row. It holds no cache: the one used does not match the tokens.

    Attributes:
        traces: A `CoptTrace` for each row; empty without CopT.
        windows: For each row, the windows of its document; empty without a document.
    """

    # They are plain attributes, because pipelines fail on output fields that are not tensors.
    if TYPE_CHECKING:
        traces: list[CoptTrace] = None  # type: ignore[assignment]
        windows: list[list[Window]] = None  # type: ignore[assignment]
        _passes: int = 0  # after the prompt's, for benchmarks
        _tokens: list[list[int]] = None  # type: ignore[assignment]  # each row's new ones, without padding
