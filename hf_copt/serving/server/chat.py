"""Put CopT behind vLLM's own handler of chat completions."""

from copy import copy
from typing import Any

from hf_copt.serving.server.options import is_ours, read_options
from hf_copt.serving.server.reply import Reply
from hf_copt.serving.server.runner import Runner
from hf_copt.serving.service import Service

MAX_CHOICES = 128  # as in OpenAI's API. Each is set up on the event loop

_PARSED_MARKERS = ("thinking_format", "restart_think_text", "restart_end_think_text")
_UNSUPPORTED = ("use_beam_search", "echo", "kv_transfer_params", "ec_transfer_params", "return_weight_versions")


class ChatHandler:
    """Stands in for the `stock` handler, which still renders the prompt, parses the reply and speaks the protocol."""

    def __init__(self, stock: Any, service: Service, runner: Runner, options: dict[str, Any]) -> None:
        self._stock, self._service, self._runner, self._options = stock, service, runner, options
        self._default = service.config(options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    async def create_chat_completion(self, request: Any, raw_request: Any = None) -> Any:
        """vLLM answers a `ValueError` with status 400."""
        own = read_options(request.vllm_xargs or {})
        request.vllm_xargs = own.others or None
        if not own.enabled:
            return await self._stock.create_chat_completion(request, raw_request)
        for name in _UNSUPPORTED:
            if getattr(request, name, None):
                raise ValueError(f"`{name}` does not work with CopT. Leave it out, or send copt_enabled=false.")
        if self._service.has_parser and (changed := [name for name in _PARSED_MARKERS if name in own.config]):
            raise ValueError(
                f"`copt_{changed[0]}` would hide the thinking from this server's reasoning parser. Leave it out, or "
                "start the server with that option."
            )
        if (request.n or 1) > MAX_CHOICES:
            raise ValueError(f"`n` is {request.n}, and CopT takes at most {MAX_CHOICES}. Send several requests.")
        config = self._service.config(self._options, own.config) if own.config else self._default
        handler = copy(self._stock)
        reply = Reply(handler.engine_client, self._service, self._runner, request, config, own.return_draft)
        handler.engine_client = reply
        response = await handler.create_chat_completion(request, raw_request)
        if hasattr(response, "__aiter__"):
            return reply.stream(response)
        if hasattr(response, "choices"):  # or else it is an error
            reply.complete(response)
        return response


def guard_other_routes(engine: Any) -> None:
    """Every route generates through this client. None may take CopT's options in silence, or pass marks to a worker."""
    stock = engine.generate

    def generate(prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        if found := next(filter(is_ours, sampling_params.extra_args or ()), None):
            raise ValueError(f"This route does not run CopT, so it takes no {found!r}. Use /v1/chat/completions.")
        return stock(prompt, sampling_params, *args, **kwargs)

    engine.generate = generate
