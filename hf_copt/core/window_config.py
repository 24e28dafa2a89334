"""ParallelComp's options."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from hf_copt.core.validation import as_options, one_of, whole_number

REGIONS = ("sink", "recent", "middle", "all")
DEFAULT_KEEP_WINDOWS = 3
DEFAULT_OVERLAP = 64  # a long sentence


@dataclass
class ParallelCompConfig:
    """ParallelComp's options. Each can also be passed to `generate` as a flat argument.

    An option left at `None` keeps the value stored with the model, or else its default.

    Attributes:
        window_size: The most document tokens in a window. By default, all the room that the model's positions leave.
        keep_windows: How many windows are kept. Default 3, or all of a document that fits the model's positions if
            `window_size` is not set either.
        capacity: Thin each kept window's cache to this many tokens for each head. Off by default.
        eviction: Thin each `"window"` as it is encoded (default), or the joined cache in one `"stage"`.
        attention_calibration: `(region, (first_layer, stop_layer))` pairs, with layers as in `range`. In those
            layers, keys of the region that draw more than 0.1 of the last question token's attention are masked.
        rank_tokens: Rank windows by the loss of only the question's last so many tokens.
        window_batch_size: How many windows are encoded in one pass. By default it follows from their size.
        window_overlap: How many tokens neighbouring windows share, so that an edge cuts no fact of that length.
            Default 64, or a quarter of a window if that is less.
    """

    window_size: int | None = None
    keep_windows: int | None = None
    capacity: int | None = None
    eviction: Literal["window", "stage"] | None = None
    attention_calibration: Sequence[tuple[str, Sequence[int]]] | None = None
    rank_tokens: int | None = None
    window_batch_size: int | None = None
    window_overlap: int | None = None

    def __post_init__(self) -> None:
        for name in ("window_size", "keep_windows", "capacity", "rank_tokens", "window_batch_size"):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), 1))
        if self.window_overlap is not None:
            self.window_overlap = whole_number("window_overlap", self.window_overlap, 0)
        if self.eviction is not None:
            one_of("eviction", self.eviction, ("window", "stage"))
        if self.attention_calibration is not None:
            given: Any = self.attention_calibration
            self.attention_calibration = [_calibration(item) for item in (given if _is_list(given) else [given])]

    def to_dict(self) -> dict[str, Any]:
        """The options that were set, as JSON types."""
        return {name: value for name, value in asdict(self).items() if value is not None}


WINDOW_OPTION_NAMES = tuple(option.name for option in fields(ParallelCompConfig))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _calibration(item: Any) -> tuple[str, tuple[int, int]]:
    layers = item[1] if _is_list(item) and len(item) == 2 else None
    if isinstance(layers, range) and layers.step == 1:
        layers = layers.start, layers.stop
    if layers is None or not _is_list(layers) or len(layers) != 2:
        raise ValueError(
            f"`attention_calibration` is a list of (region, layer range), such as [('middle', (0, 8))], but holds "
            f"{item!r}."
        )
    one_of("attention_calibration's region", item[0], REGIONS)
    first = whole_number("attention_calibration's first layer", layers[0], 0)
    return item[0], (first, whole_number("attention_calibration's stop layer", layers[1], first + 1))


def resolve_window_config(*places: Any, stored: Sequence[Any] = ()) -> ParallelCompConfig:
    """Merge options from several places, the later over the earlier, and all over those that are `stored`."""
    merged: dict[str, Any] = {}
    for place in (*stored, *places):
        merged |= as_options("parallel_comp_config", place, WINDOW_OPTION_NAMES)
    config = ParallelCompConfig(**merged)
    if config.eviction is not None and config.capacity is None:
        raise ValueError("`eviction` says how a cache is thinned, but `capacity` is not set. Set that too.")
    return config
