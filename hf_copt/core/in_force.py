"""The options in force for a model, once the presets that depend on it are worked out."""

from collections.abc import Sequence
from typing import Any

from hf_copt.core.config import CoptConfig, is_on, merge_options, resolve_config
from hf_copt.core.formats.detection import only_thinks
from hf_copt.core.formats.families import PLAIN
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.turns import SELF_CHECK_TEXT, encode_early_exit, encode_result, encode_self_check
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.presets import AUTO, Model, model_preset


def config_for(
    model_name: str, vocabulary: Vocabulary, places: Sequence[Any], stored: Sequence[Any] = (), advise: bool = True
) -> CoptConfig:
    """`options_in_force` for vLLM and evaluation, which look no tokens up. A run times all its methods alike."""
    options = options_in_force(model_name, vocabulary, places, stored, advise).to_dict()
    options.pop("auto_lookup", None)
    return resolve_config(options)


def options_in_force(
    model_name: str, vocabulary: Vocabulary, places: Sequence[Any], stored: Sequence[Any] = (), advise: bool = True
) -> CoptConfig:
    """The frozen options of a call, as `merge_options` merges them, with `"auto"` and `"fast"` worked out.

    Args:
        advise: Whether to warn, once for each model, if the gate has to be guessed.
    """
    given, beneath = merge_options(*places, stored=stored), {}
    insists_on_draft = given.get("tau_a") == "inf" or given.get("ensure_answer") is False
    if not insists_on_draft and only_thinks(vocabulary):
        given.setdefault("draft", False)
    if preset := given.pop("preset", None):
        can_wrap_up = "early_exit_text" in given or encode_early_exit(vocabulary, None) is not None
        can_confirm = given.get("show_draft") != "adaptive" and given.get("draft", True)
        can_confirm = can_confirm and encode_result(vocabulary, "0") is not None
        model = Model(model_name, can_self_check(vocabulary, CoptConfig(**given)), can_wrap_up, can_confirm)
        beneath = model_preset(preset, given, model, advise)
    options = merge_options(beneath, given)
    if options.get("hedge") == AUTO and (options.get("show_draft") == "adaptive" or options.get("draft") is False):
        del options["hedge"]
    if is_on(options.get("hedge")) and options.get("show_draft") == "adaptive":
        raise ValueError("`hedge` thinks before there is a draft to show. Pass show_draft='never', or drop `hedge`.")
    if is_on(options.get("confirm")) and options.get("show_draft") == "adaptive":
        raise ValueError("`confirm` needs a thought that has not seen the draft. Pass show_draft='never', or drop it.")
    return resolve_config(options)


def can_self_check(vocabulary: Vocabulary, config: CoptConfig) -> bool:
    """Whether the tokenizer can spell the self-check's question and tell its answers apart."""
    unmarked = ThinkingFormat.from_dict(vars(PLAIN) | {"skip_marker": config.self_check_text or SELF_CHECK_TEXT})
    return encode_self_check(unmarked, vocabulary, config.self_check_text, config.self_check_answers) is not None
