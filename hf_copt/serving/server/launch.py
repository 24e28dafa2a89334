"""From CopT's options to the command line and the environment of `vllm serve`."""

import argparse
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from hf_copt.common.prompting import THINKING_SWITCHES, check_folder, prompt_ids
from hf_copt.core.config import CoptConfig
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.setup import make_row
from hf_copt.serving.server.log import check_log
from hf_copt.serving.server.options import with_both_switches
from hf_copt.serving.server.plugin import Endpoint
from hf_copt.serving.server.settings import SETTINGS, live_options
from hf_copt.serving.server.templates import SAMPLE_CHAT, effort_map, with_template
from hf_copt.serving.service import needs_extension, reads_entropy, resolve
from hf_copt.serving.worker.support import EXTENSION, check_version, require_vllm

# vLLM's reasoning parser for each format, for the replies in which CopT has no part.
REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "qwen3_5", "smollm3"), "qwen3"),
    **{name: name for name in ("deepseek_r1", "gemma4", "kimi_k2", "minimax_m2", "mistral", "olmo3", "seed_oss")},
    "deepseek_v3_1": "deepseek_v3",
    "glm4_5": "glm45",
    "glm4_7": "glm47",
    "gpt_oss": "openai_gptoss",
    "nemotron_3": "nemotron_v3",
}
# vLLM's flags whose own defaults do not suit CopT.
DEFAULT_FLAGS = {
    "sse-keep-alive-interval": "10",
    "shutdown-timeout": "600",  # the time for which OpenAI's and Anthropic's clients wait
    # Sliding windows and recurrent states are otherwise cached for prompts only, and side passes prefill the thought.
    "prefix-cache-retention-interval": "None",
}
_NEEDS_CONSENT = "lora_hf_hub_resolver"  # to name it in `VLLM_PLUGINS` is to let clients fetch adapters from the Hub
_PLUGIN_GROUPS = ("general", "platform", "io_processor", "stat_logger")


def serve_command(
    model: str,
    options: Mapping[str, Any],
    extension: bool | None,
    flags: Sequence[str],
    auditing: Mapping[str, Any] | None = None,
) -> tuple[list[str], dict[str, str]]:
    """The command and the environment variables to add.

    Without a choice, the `extension` is used if it is needed. `auditing` has the settings of the `Auditor`.
    """
    require_vllm()
    if not entry_points(group="vllm.endpoint_plugins", name=Endpoint.name):
        raise ImportError('vLLM cannot find hf-copt\'s plugin. Install the package again: pip install "hf-copt[vllm]".')
    given = _read_flags(flags)
    if given.grpc or os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise ValueError("--grpc and VLLM_USE_RUST_FRONTEND load no plugins, so CopT would not run. Turn that off.")
    thinking = dict.fromkeys(THINKING_SWITCHES, True)
    template_args = thinking | (with_both_switches(given.default_chat_template_kwargs, "medium") or {})
    config, format_name, efforts = _inspect(model, live_options(options), given, template_args)
    if extension is False and needs_extension(config):
        raise ValueError(
            "gate='kappa' and show_draft='adaptive' need the worker extension. Drop --no-worker-extension, or pass "
            "--gate logprob, entropy, self_check or mixed."
        )
    settings = {"options": options, "private_embeddings": False, **(auditing or {})}
    if config.draft is False and any(settings.get(name) for name in ("audit", "shadow", "log")):
        raise ValueError("--audit, --shadow and --log are about drafts, and this server makes none. Pass --draft.")
    if log := settings.get("log"):
        check_log(Path(log))
    if extension is None:
        # On a lower bound of the entropy, more drafts would stand than a calibration has vouched for.
        extension = needs_extension(config) or bool(config.calibrated_for and reads_entropy(config))
    own = []
    if extension:
        check_version()
        if given.worker_extension_cls:
            raise ValueError("vLLM takes one worker extension, and CopT needs its own. Drop --worker-extension-cls.")
        own += ["--worker-extension-cls", EXTENSION]
        if not (given.enforce_eager or given.enable_prompt_embeds):
            own.append("--enable-prompt-embeds")
            settings["private_embeddings"] = True
    if given.reasoning_parser is None and format_name in REASONING_PARSERS:
        own += ["--reasoning-parser", REASONING_PARSERS[format_name]]
    for name, value in DEFAULT_FLAGS.items():
        if getattr(given, name.replace("-", "_")) is None:
            own += [f"--{name}", value]
    # These two come last, since they hold the operator's own values too.
    if efforts:
        own += ["--reasoning-effort-map", json.dumps(efforts | (given.reasoning_effort_map or {}))]
    if format_name != "plain":
        own += ["--default-chat-template-kwargs", json.dumps(template_args)]
    command = [sys.executable, "-m", "hf_copt.serving.server.processes", "serve", model, *flags, *own]
    return command, {SETTINGS: json.dumps(settings), "VLLM_PLUGINS": _plugins()}


def _read_flags(flags: Sequence[str]) -> argparse.Namespace:
    """Those of vLLM's flags that bear on ours, from its `--config` file too."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = argparse.ArgumentParser(prog="hf-copt serve", add_help=False, allow_abbrev=False)
    for name in (
        *("config", "tokenizer", "tokenizer-mode", "revision", "tokenizer-revision", "chat-template"),
        *("reasoning-parser", "worker-extension-cls", *DEFAULT_FLAGS),
    ):
        parser.add_argument(f"--{name}")
    for name in ("default-chat-template-kwargs", "reasoning-effort-map"):
        parser.add_argument(f"--{name}", type=json.loads)
    for name in ("trust-remote-code", "enforce-eager", "enable-prompt-embeds", "grpc"):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction)

    def parse(words: Sequence[str]) -> argparse.Namespace:
        dashed = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in words]  # as vLLM does
        return parser.parse_known_args(dashed)[0]

    given = parse(flags)
    return parse([*FlexibleArgumentParser().load_config_file(given.config), *flags]) if given.config else given


def _inspect(
    model: str, options: Mapping[str, Any], given: argparse.Namespace, template_args: Mapping[str, Any]
) -> tuple[CoptConfig, str, dict[str, str]]:
    """The options in force, the thinking format's name and the map of efforts, before the weights are loaded."""
    from vllm.tokenizers import get_tokenizer
    from vllm.transformers_utils.config import get_config, try_get_generation_config

    check_folder(model)
    loading = {"revision": given.revision, "trust_remote_code": bool(given.trust_remote_code)}
    own = {"tokenizer_mode": given.tokenizer_mode or "auto", "revision": given.tokenizer_revision or given.revision}
    tokenizer = get_tokenizer(given.tokenizer or model, **loading | own)
    vocabulary = Vocabulary(with_template(tokenizer, given.chat_template))
    stored = try_get_generation_config(model, **loading)
    config = resolve(model, vocabulary, stored.to_diff_dict() if stored else {}, options)
    model_type = get_config(model, **loading).get_text_config(decoder=True).model_type
    rules = Rules(config=config, vocabulary=vocabulary, max_new_tokens=1, end_ids=(), model_type=model_type)
    markers = make_row(0, prompt_ids(vocabulary, SAMPLE_CHAT, template_args), rules, 1).markers
    replaced = config.restart_think_text or config.restart_end_think_text
    format_name = "custom" if markers is None or replaced else markers.format.name
    return config, format_name, effort_map(vocabulary, model_type, template_args)


def _plugins() -> str:
    """An endpoint plugin must be named in `VLLM_PLUGINS`, which then shuts out every plugin that it does not name."""
    if (chosen := os.environ.get("VLLM_PLUGINS")) is not None:
        names = list(filter(None, chosen.split(",")))
    else:
        points = (point for group in _PLUGIN_GROUPS for point in entry_points(group=f"vllm.{group}_plugins"))
        names = [point.name for point in points if point.name != _NEEDS_CONSENT]
    return ",".join(dict.fromkeys([*names, Endpoint.name]))
