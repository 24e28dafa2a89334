"""The four tiny trained models in tests/models, and helpers to call them."""

import random
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_copt  # noqa: F401  (registers the strategies)
from hf_copt.core.formats.side_passes import SidePass

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "tests" / "models"
NAMES = ("qwen3", "qwen2", "qwen3_5", "gpt_oss")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Thresholds at the scale of the tiny models' scores: some drafts pass, and visibility changes often.
OPTIONS = {"tau_a": 0.01, "tau_r": 0.003, "max_new_tokens": 160}
# Their vocabulary cannot spell the real questions, and their thoughts have no paragraphs.
SELF_CHECK = {"self_check_text": "sum a 1 b 2", "self_check_answers": ("3", "4")}
EXIT_TEXT = {"after": ",", "question": " the total", "yes": "is", "no": "makes", "wrap_up": " thus."}
# With the fixture `toy_confirm`, a long enough thought confirms every draft.
CONFIRMING = {"gate": "logprob", "tau_a": -1.0, "confirm": 0.0, "early_exit_text": EXIT_TEXT}


@cache
def load(name):
    """A shared (model, tokenizer): a test must leave both as it found them."""
    source = name if "/" in name else MODELS / name
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(source, padding_side="left")


def toy_result(vocabulary, result):
    """`encode_result` in the words of the test-bed models."""
    return SidePass(tuple(vocabulary.encode(f"the answer is {result}")), tuple(vocabulary.encode(".,")), scored=1)


def question(digits):
    return "sum" + "".join(f" {letter} {digit}" for letter, digit in zip("abcdefghijkl", digits, strict=False))


def sums(count, seed=0):
    """`count` (question, total) pairs of 2 to 12 digits."""
    rng = random.Random(seed)
    rows = [[rng.randrange(10) for _ in range(rng.randint(2, 12))] for _ in range(count)]
    return [(question(digits), sum(digits)) for digits in rows]


EASY = question([6, 3])
HARD = question([0, 7, 4, 3, 9, 1, 5, 0, 0, 0, 8])
MIXED = [EASY, HARD, question([0, 8, 3, 7, 7, 8, 3, 5]), question([9, 1, 4, 1]), question([9, 6, 6, 6, 7, 6, 4, 4, 7])]


def encode(tokenizer, questions, **template):
    chats = [[{"role": "user", "content": text}] for text in questions]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt", **template
    )


def run(name, questions, **options):
    """CopT's output on a test-bed model, greedy unless `options` say otherwise."""
    model, tokenizer = load(name)
    inputs = encode(tokenizer, questions)
    return model.generate(**inputs, custom_generate="copt", return_dict_in_generate=True, **OPTIONS | options)


def replies(name, questions, **options):
    """The text that CopT returns after each prompt, with markers and without padding, and the traces."""
    _, tokenizer = load(name)
    out = run(name, questions, **options)
    new = out.sequences[:, encode(tokenizer, questions)["input_ids"].shape[1] :]
    return [tokenizer.decode(row[row != tokenizer.pad_token_id]) for row in new], out.traces


@cache
def _mixed_traces(name, show_draft):
    return dict(zip(MIXED, run(name, MIXED, show_draft=show_draft).traces, strict=True))


def usual(name, questions=MIXED, show_draft="adaptive"):
    """The traces of `run` for some of `MIXED`, up to rounding. They come from one batch, which all tests share."""
    return [_mixed_traces(name, show_draft)[question] for question in questions]
