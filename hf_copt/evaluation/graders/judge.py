"""Ask a model whether two replies give the same answer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from hf_copt.backends.protocol import Backend, fitting_prompt
from hf_copt.core.formats.families import PLAIN
from hf_copt.core.formats.turns import encode_self_check
from hf_copt.evaluation.graders.grader import Pair
from hf_copt.evaluation.graders.text import stated

# A small model compares reliably only if the expected answer comes last, under a name of its own.
PROMPT = """Question: {question}

Reply: {reply}

Correct answer: {expected}

Is the reply's final answer the same as the correct answer? Reply Yes or No."""
MAX_TEXT_CHARACTERS = 4000
_FORMAT_OPTIONS = ("thinking_format", "end_of_thinking_text", "restart_think_text", "restart_end_think_text")
# The draft is one token, at which the row ends. Nothing is thought, and nothing is scored.
_ONE_TOKEN = {
    "gate": "logprob",
    "tau_a": -math.inf,
    "show_draft": "never",
    "draft_max_new_tokens": 1,
    "ensure_answer": False,
    "max_new_tokens": 64,
    "do_sample": False,
    "repetition_penalty": 1.0,
}


def _clipped(text: str, end: int = 0) -> str:
    """The start of a long text, and as much again of its end, or the last `end` characters if those are more."""
    half = MAX_TEXT_CHARACTERS // 2
    return text if len(text) <= half + max(half, end) else f"{text[:half]} [...] {text[-max(half, end) :]}"


def judge_prompt(question: str, pair: Pair) -> str:
    """Of a long reply, only the working before a marked answer is left out."""
    reply, expected = (_clipped(text, 2 * len(stated(text))) for text in (pair.reply, pair.expected))
    return PROMPT.format(question=_clipped(question), expected=expected, reply=reply)


# A judge that gets these wrong cannot be trusted with any.
CONTROLS = {
    judge_prompt("What is the capital of France?", Pair(f"It is {city}.", "Paris", True)): city == "Paris"
    for city in ("Paris", "Rome")
}


class Judge:
    """A model that picks Yes or No, in any case, as the first token of its answer, greedily and with thinking skipped.

    Of CopT's `options`, it takes only those that say how the model marks its thinking.
    """

    def __init__(self, backend: Backend, options: Mapping[str, Any]) -> None:
        self._backend = backend
        self._options = {name: options[name] for name in _FORMAT_OPTIONS if name in options} | _ONE_TOKEN
        # Each has the words in lower case too, and after a space.
        spellings = (
            encode_self_check(PLAIN, backend.vocabulary, None, pair) for pair in (("Yes", "No"), ("YES", "NO"))
        )
        if not (checks := [check for check in spellings if check]):
            raise ValueError("The judge's tokens cannot spell Yes and No. Name another model with --judge-model.")
        self._yes = {token for check in checks for token in check.yes}
        self._allowed = sorted(self._yes.union(*(check.no for check in checks)))

    def same(self, prompts: Sequence[str]) -> list[bool]:
        """The verdict on each of a batch of `judge_prompt`s."""
        ids = [fitting_prompt(self._backend, [{"role": "user", "content": prompt}]) for prompt in prompts]
        options = self._options | {"allowed_tokens": self._allowed, "max_running_rows": len(ids)}
        traces = [trace for _, trace in sorted(self._backend.run(ids, options, "draft"))]
        picked = [next((token for token in reversed(t.raw_ids) if token in self._allowed), None) for t in traces]
        if None in picked:
            raise ValueError("the judge gave no verdict, as its positions ran out. Name another with --judge-model.")
        return [token in self._yes for token in picked]
