"""The cache that a call decodes on. It is always the call's own: a cache that the caller passes is only read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin

from hf_copt.engine.cache.int8 import DEFAULT_RECENT_WINDOW, Int8Layer
from hf_copt.engine.cache.int8_store import Int8Store
from hf_copt.engine.cache.kinds import layer_kind
from hf_copt.engine.cache.layers import AttentionLayer, Layer, Lookback, RecurrentLayer
from hf_copt.engine.cache.store import Columns
from hf_copt.engine.compat import takes_dynamic_cache

LayerFactory = Callable[[int | None], AttentionLayer]  # from the size of the sliding window


class LayerCache(Cache):
    """A `Cache` of this package's layers, or of views of them."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__(layers=list(layers))
        self._first_attention = next(layer for layer in layers if isinstance(layer, CacheLayerMixin))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        # Recurrent layers keep counters of their own, which know nothing of replays and freed columns.
        return self._first_attention.get_seq_length()


class DecodeCache(LayerCache):
    """The main cache. `stateful` lists the layers that hold anything."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__(layers)
        self.lookback = Lookback()
        self.attention = [layer for layer in layers if isinstance(layer, AttentionLayer)]
        self.recurrent = [layer for layer in layers if isinstance(layer, RecurrentLayer)]
        self.stateful: list[Layer] = [*self.attention, *self.recurrent]
        for layer in self.attention:
            layer.lookback = self.lookback

    def derive(self, make_view: Callable[[Any], Any]) -> LayerCache:
        """A cache with a view in place of each stateful layer."""
        kinds = (AttentionLayer, RecurrentLayer)
        return LayerCache([make_view(layer) if isinstance(layer, kinds) else layer for layer in self.layers])


def stock_layers(model: Any) -> list[Any]:
    """The empty layers that transformers would give `model`, if every one is of a kind that is supported."""
    config = model.config.get_text_config(decoder=True)
    name = type(model).__name__
    if not takes_dynamic_cache(model):
        raise ValueError(f"{name} has a cache class of its own, which is not supported. Use stock `generate` for it.")
    if getattr(config, "attention_chunk_size", None):
        raise ValueError(f"{name} uses chunked attention, which is not supported. Use stock `generate` for it.")
    layers = DynamicCache(config=config).layers
    for layer in layers:
        if layer_kind(layer) is None:
            raise ValueError(
                f"{name} has a cache layer of kind {type(layer).__name__}, which cannot be replayed. Full, "
                "sliding-window and recurrent layers are supported; use stock `generate` for this model."
            )
    return list(layers)


def layer_factory(given: Any, implementation: str | None, most: int | None = None) -> LayerFactory:
    """How keys and values are held, from the caller's cache or `cache_implementation`, for `most` columns."""
    if hasattr(given, "int8_settings") or implementation == "quantized":
        settings = getattr(given, "int8_settings", (DEFAULT_RECENT_WINDOW, "token"))
        return partial(Int8Layer, make_store=partial(Int8Store, *settings))
    return partial(AttentionLayer, make_store=partial(Columns, most, offloads(given, implementation)))


def offloads(given: Any, implementation: str | None) -> bool:
    """Whether the caller wants keys and values in host memory."""
    return implementation in ("offloaded", "offloaded_static") or bool(getattr(given, "offloading", False))


def build_cache(model: Any, make_layer: LayerFactory, given: Any = None, rows: int = 0) -> DecodeCache:
    """An empty cache for `model`, or one that starts as a copy of `given`, spread over `rows` rows."""
    if given is not None and not isinstance(given, Cache):
        raise TypeError(f"The cache must be a transformers `Cache`, but is a {type(given).__name__}.")
    layers = []
    for index, stock in enumerate(stock_layers(model)):
        source = given.layers[index] if given is not None and index < len(given.layers) else stock
        if layer_kind(stock) == "stateless":
            layers.append(stock)
        elif layer_kind(stock) == "recurrent":
            layers.append(_copy_recurrent(source, rows))
        else:
            layers.append(make_layer(getattr(stock, "sliding_window", None)))
            _copy_attention(source, layers[-1], rows)
    return DecodeCache(layers)


def cache_rows(cache: Any) -> int:
    """The batch size of a cache that holds tokens."""
    return next(len(layer.keys) for layer in cache.layers if getattr(layer, "keys", None) is not None)


def _refuse(source: object) -> ValueError:
    return ValueError(
        f"The cache that was passed has a {type(source).__name__} where this model needs another kind of layer, or "
        "one that cannot be replayed. Pass DynamicCache(config=model.config), a StaticCache or an hf_copt.Int8Cache."
    )


def _spread(size: int, rows: int) -> list[int]:
    if rows % size:
        raise ValueError(f"The cache that was passed holds {size} rows, and the call has {rows}. Give it 1 or {rows}.")
    return [row // (rows // size) for row in range(rows)]


def _copy_recurrent(source: Any, rows: int) -> RecurrentLayer:
    if layer_kind(source) != "recurrent":
        raise _refuse(source)
    layer = RecurrentLayer(source)
    if (state := layer.conv_states[0]) is not None:
        layer.select(_spread(len(state), rows))
    return layer


def _copy_attention(source: Any, layer: AttentionLayer, rows: int) -> None:
    if layer_kind(source) not in ("full", "sliding", "int8"):
        raise _refuse(source)
    if not (length := int(source.get_seq_length())):
        return
    if layer_kind(source) == "int8":
        # Copying the stores as they are saves the tokens from a second quantisation.
        layer.stores = [store.clone() for store in source.stores]
    else:
        layer.load([source.keys[:, :, :length], source.values[:, :, :length]], length)
    # Reading no columns gives the number of rows, and dequantises nothing.
    layer.select(_spread(len(layer.stores[0].read(length)), rows))
