"""The endpoint plugin.

vLLM only logs a plugin that fails to load, and would then serve without CopT. So whatever can fail is left to
`init_state`, where an error stops the server.
"""

import json
import logging
import os
from typing import Any

SETTINGS = "HF_COPT_SERVE"  # the environment variable in which `hf-copt serve` passes its settings on, as JSON

logger = logging.getLogger("vllm.hf_copt")


class Endpoint:
    name, required_tasks = "hf_copt", None

    def attach_router(self, app: Any) -> None:
        """CopT adds no route."""

    async def init_state(self, engine: Any, state: Any, args: Any) -> None:
        from hf_copt.serving.server.chat import ChatHandler, guard_other_routes
        from hf_copt.serving.server.launch import live_options
        from hf_copt.serving.server.runner import Runner
        from hf_copt.serving.service import Service

        if engine is None or getattr(state, "openai_serving_chat", None) is None:
            raise ValueError("This server has no chat completions for CopT to run behind. Serve a generative model.")
        settings = json.loads(os.environ.get(SETTINGS, "{}"))
        service = Service(engine.vllm_config, engine.renderer.tokenizer)
        config = service.config(live_options(settings.get("options", {})))
        runner = Runner(engine, service)
        if service.extension:
            await runner.attach()
        if settings.get("private_embeddings"):
            # The workers have their own copy of this. Here it decides only whether a client may send tensors.
            engine.model_config.enable_prompt_embeds = False
        guard_other_routes(engine)
        # With the gate named, a request that chooses another does not inherit its threshold.
        options = config.to_dict() | {"gate": config.gate}
        state.openai_serving_chat = ChatHandler(state.openai_serving_chat, service, runner, options)
        logger.info(
            "CopT runs on /v1/chat/completions (and /invocations): gate=%s, tau_a=%s, show_draft=%s, %s.",
            *(getattr(config.gate, "__name__", config.gate), config.tau_a, config.show_draft),
            "with the worker extension, which passed its check" if service.extension else "on public interfaces only",
        )
        if config.gate in ("entropy", "mixed") and not service.extension:
            logger.warning("Entropies are lower bounds, so more drafts stand. --worker-extension makes them exact.")
        logger.warning(
            "CopT does NOT run on any other route, such as /v1/completions, /v1/responses, /v1/messages and "
            "/v1/chat/completions/batch. Those decode in the ordinary way."
        )
