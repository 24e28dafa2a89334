"""What importing the package adds to transformers. None of it needs the network or `trust_remote_code`."""

import functools
from typing import Any

from transformers import GenerationMixin

from hf_copt.api.pipeline import register_pipeline
from hf_copt.api.saving import register_saving
from hf_copt.engine.continuous import register_continuous_batching
from hf_copt.engine.strategies import STRATEGIES


class Strategy(str):
    """A strategy's name, which can also be called as `strategy(model, **arguments_of_generate)`.

    `generate` drops the streamer and the tokenizer before it calls a function, but hands a name everything.
    """

    __slots__ = ()

    def __call__(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return STRATEGIES[self](*args, model=model, **kwargs)


def register() -> None:
    """Answer for our two names where transformers looks recipes up. Every other name goes where it went before."""
    stock = GenerationMixin.load_custom_generate

    @functools.wraps(stock)
    def load_custom_generate(self: Any, pretrained_model_name_or_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        # `from_pretrained` looks for a recipe in the model's own folder, which may happen to have such a name.
        if isinstance(name, str) and name in STRATEGIES and not _called_by_loader(kwargs):
            return STRATEGIES[name]
        return stock(self, name, *args, **kwargs)

    GenerationMixin.load_custom_generate = load_custom_generate  # type: ignore[method-assign]
    register_continuous_batching()
    register_pipeline()
    register_saving()


def _called_by_loader(options: dict[str, Any]) -> bool:
    return {"cache_dir", "force_download", "subfolder"} <= options.keys()
