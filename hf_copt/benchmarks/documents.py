"""A pass-key test: ParallelComp against stock `generate` on the whole prompt and on a truncated one."""

import random
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from hf_copt.api.documents import document_inputs
from hf_copt.api.interactive.document import with_document
from hf_copt.benchmarks.measure import spread
from hf_copt.benchmarks.prompts import Run, first_token, summary
from hf_copt.benchmarks.texts import prose
from hf_copt.engine.call.support import position_limit
from hf_copt.engine.prefill.document import cut_windows

NEEDLE = "The pass key is {key}. Remember it. {key} is the pass key."
QUESTION = "What number is the pass key?"
ANSWER_TOKENS = 20


@dataclass(frozen=True)
class PassKey:
    """The test. Trial `i` hides its key `(i + 0.5) / trials` of the way through a new document.

    Attributes:
        truncate_to: The truncated prompt keeps this many of the document's tokens, half from each end. By default
            as many as the kept windows hold.
        straddle: Move each key onto the nearest place where a window ends.
    """

    document_tokens: int = 2048
    window_size: int = 256
    keep_windows: int = 1
    capacity: int | None = None
    trials: int = 8
    truncate_to: int | None = None
    baselines: bool = True
    window_overlap: int = 0
    straddle: bool = False


def compare_documents(model: Any, tokenizer: Any, test: PassKey, source: str | None = None) -> dict[str, Any]:
    """For each method: the keys found, the seconds to the first token, and the peak memory."""
    if not tokenizer.chat_template:
        raise ValueError("The pass-key test needs a trained model with a chat template.")
    runs: dict[str, list[tuple[bool, Run]]] = {}
    windows = {name: getattr(test, name) for name in ("window_size", "keep_windows", "capacity", "window_overlap")}
    model.generate(**tokenizer(QUESTION, return_tensors="pt").to(model.device), max_new_tokens=2)  # warm up
    for trial in range(test.trials):
        key, inputs = _trial(tokenizer, test, trial, source, model.device)
        methods = {"parallel_comp": {**inputs, **windows, "custom_generate": "parallel_comp"}}
        ids, (start, end) = inputs["input_ids"], inputs["document_span"]
        half = min(end - start, test.truncate_to or test.window_size * test.keep_windows) // 2
        cut = torch.cat([ids[:, : start + half], ids[:, end - half :]], 1)
        for name, prompt in {"stock_whole": ids, "stock_truncated": cut}.items():
            if test.baselines and prompt.shape[1] + ANSWER_TOKENS <= position_limit(model):
                methods[name] = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        for name in list(methods)[:: -1 if trial % 2 else 1]:
            run = first_token(model, **methods[name], max_new_tokens=ANSWER_TOKENS)
            reply = tokenizer.decode(run.call.result[0, methods[name]["input_ids"].shape[1] :])
            runs.setdefault(name, []).append((key in reply, run))

    report: dict[str, Any] = {"settings": asdict(test)}
    for name, results in runs.items():
        found, timed = zip(*results, strict=True)
        report[name] = {"found": f"{sum(found)} of {len(found)}", **summary(timed)}
    if len(runs.get("stock_whole", ())) == test.trials:
        pairs = zip(runs["stock_whole"], runs["parallel_comp"], strict=True)
        report["speed_up"] = {"first_token": spread([whole.seconds / ours.seconds for (_, whole), (_, ours) in pairs])}
    elif test.baselines:
        report["stock_whole"] = {"skipped": f"the prompt exceeds the model's {position_limit(model)} positions"}
    return report


def _trial(tokenizer: Any, test: PassKey, trial: int, source: str | None, device: Any) -> tuple[str, dict[str, Any]]:
    key = str(random.Random(trial).randrange(10_000, 100_000))
    needle = NEEDLE.format(key=key)
    sentences = prose(tokenizer, test.document_tokens - len(tokenizer.encode(" " + needle)) - 2, trial, source)
    at = int(len(sentences) * (trial + 0.5) / test.trials)
    before, after = " ".join(sentences[:at]), " ".join(sentences[at:])
    if test.straddle:
        before, after = _split_at_edge(tokenizer, test, before, needle, after)
    document = " ".join(filter(None, (before, needle, after)))
    messages = [{"role": "user", "content": with_document(document, QUESTION)}]
    return key, document_inputs(tokenizer, messages, document, device, enable_thinking=False)


def _split_at_edge(tokenizer: Any, test: PassKey, before: str, needle: str, after: str) -> tuple[str, str]:
    """The same text, parted so that the end of the nearest window will cut the needle's first key in two."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    filler, length, at = encode(f"{before} {after}".strip()), len(encode(" " + needle)), len(encode(before))
    edges = [stop for _, stop in cut_windows(len(filler) + length, test.window_size, test.window_overlap)[:-1]]
    if not edges:
        raise ValueError("--straddle needs more than one window. Raise --document-tokens.")
    inside = NEEDLE.index("{") + 2
    cut = min(edges, key=lambda edge: abs(edge - at)) - len(encode(" " + needle[:inside]))
    return tokenizer.decode(filler[:cut]).strip(), tokenizer.decode(filler[cut:]).strip()
