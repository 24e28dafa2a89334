"""Tell transformers' cache layers apart."""

from typing import Literal

LayerKind = Literal["full", "sliding", "recurrent", "stateless", "int8"]

# By exact name: a subclass holds more state than its base, and a recipe has its own copy of `Int8Layer`.
_KINDS: dict[str, LayerKind] = {
    "DynamicLayer": "full",
    "StaticLayer": "full",
    "DynamicSlidingWindowLayer": "sliding",
    "StaticSlidingWindowLayer": "sliding",
    "LinearAttentionLayer": "recurrent",
    "DummyLayer": "stateless",
    "Int8Layer": "int8",
}


def layer_kind(layer: object) -> LayerKind | None:
    """`None` for a layer that cannot be replayed."""
    return _KINDS.get(type(layer).__name__)
