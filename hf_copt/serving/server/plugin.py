"""The endpoint plugin.

vLLM only logs a plugin that fails to load, and would then serve without CopT. So whatever can fail is imported in its
methods, where an error stops the server.
"""

import json
import logging
import os
from copy import copy
from typing import Any

logger = logging.getLogger("vllm.hf_copt")


class Endpoint:
    name, required_tasks = "hf_copt", None

    def attach_router(self, app: Any) -> None:
        from hf_copt.serving.server.wire import Middleware

        app.add_middleware(Middleware)

    async def init_state(self, engine: Any, state: Any, args: Any) -> None:
        from hf_copt.serving.server.admission import Admission
        from hf_copt.serving.server.audit import Auditor
        from hf_copt.serving.server.options import Steering
        from hf_copt.serving.server.reply import Server
        from hf_copt.serving.server.routes import ROUTES, hook_routes
        from hf_copt.serving.server.runner import Runner
        from hf_copt.serving.server.settings import SETTINGS, live_options
        from hf_copt.serving.service import Service, reads_entropy

        if engine is None or getattr(state, "openai_serving_chat", None) is None:
            raise ValueError("This server has no chat completions for CopT to run behind. Serve a generative model.")
        settings = json.loads(os.environ.get(SETTINGS, "{}"))
        if settings.get("private_embeddings"):
            _hide_embeddings(engine)
        service = Service(engine.vllm_config, _tokenizer(engine, args.chat_template))
        config = service.config(live_options(settings.get("options", {})))
        steering = Steering(service, config)
        state.copt_admission = admission = Admission(engine)
        runner = Runner(engine, service, admission)
        if service.extension:
            await runner.attach()
        auditor = Auditor(service, steering, runner, settings)
        admission.watch(auditor.close)
        strict_tools = args.tool_strict_level not in (None, "auto")
        hook_routes(engine, state, args, Server(service, steering, admission, runner, auditor, strict_tools))
        logger.info(
            "CopT %s %s, %s: %s. Other routes decode in the ordinary way.",
            *("shadows" if auditor.shadow else "runs on", ROUTES),
            "with the worker extension, which passed its check" if service.extension else "on public interfaces only",
            steering.stored | {"tau_a": config.tau_a},
        )
        if reads_entropy(config) and not service.extension:
            logger.warning("Entropies are lower bounds, so more drafts stand. --worker-extension makes them exact.")


def _tokenizer(engine: Any, chat_template: str | None) -> Any:
    """The renderer's tokenizer is a pool of copies, whose template cannot be replaced."""
    from vllm.tokenizers import cached_tokenizer_from_config

    from hf_copt.serving.server.templates import with_template

    if chat_template is None:
        return engine.renderer.tokenizer
    return with_template(cached_tokenizer_from_config(engine.model_config), chat_template)


def _hide_embeddings(engine: Any) -> None:
    """Only the workers need `--enable-prompt-embeds`. Here it lets clients send tensors, and reserves a token."""
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.tokenizers.hf import maybe_make_thread_pool
    from vllm.tokenizers.registry import cached_get_tokenizer

    model = engine.model_config
    model.enable_prompt_embeds = False
    cached_get_tokenizer.cache_clear()  # the renderer's shallow copy has added the token to the cached one too
    tokenizer = copy(cached_tokenizer_from_config(model))
    engine.renderer.tokenizer = maybe_make_thread_pool(tokenizer, model.renderer_num_workers + 1)
