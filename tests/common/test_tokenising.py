import random

import pytest
from testbed import load
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_copt.common import tokenising
from hf_copt.common.prompting import prompt_ids
from hf_copt.core.formats.vocabulary import Vocabulary

SLICE = 256
WORDS = ["the ", "door ", "code ", "is ", "739251", ". ", ".\n\n", "  ", "naïve ", "门锁", "\n"]


class Watched:
    """A tokenizer that notes the length of each text that it is given."""

    def __init__(self, tokenizer):
        self.inner, self.lengths = tokenizer, []

    def __call__(self, text, **options):
        self.lengths.append(len(text))
        return self.inner(text, **options)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(tokenising, "SLICE_CHARACTERS", SLICE)


def prose(seed):
    return "".join(random.Random(seed).choices(WORDS, k=1500))


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "prepends a space"])
def test_slices_give_the_tokens_of_the_whole_text(kind):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(False) if kind == "bytes" else pre_tokenizers.Metaspace()
    if kind == "prepends a space":
        inner.normalizer = normalizers.Prepend("▁")
    inner.train_from_iterator([prose(0)], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    tokenizer = Watched(PreTrainedTokenizerFast(tokenizer_object=inner))
    for seed in range(5):
        assert tokenising.tokenise(tokenizer, prose(seed)) == inner.encode(prose(seed)).ids
    assert max(tokenizer.lengths) <= SLICE + tokenising.LEAD_CHARACTERS
    if kind == "bytes":
        unbroken = "".join(random.Random(0).choices(["the", "door", "门锁"], k=1500))
        spelled = tokenizer.convert_ids_to_tokens(tokenising.tokenise(tokenizer, unbroken))
        assert "".join(spelled) == "".join(inner.encode(unbroken).tokens)


def test_a_huge_question_is_refused_after_little_of_it_is_read():
    tokenizer = Watched(load("qwen3")[1])
    chat = [{"role": "user", "content": "a 1 " * 100_000}]
    with pytest.raises(ValueError, match=r"far more than fit the model's 500 positions.*--document"):
        prompt_ids(Vocabulary(tokenizer), chat, {}, positions=500)
    assert sum(tokenizer.lengths) < 3000
    chat = [{"role": "user", "content": "a 1 " * 200}]
    whole = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, enable_thinking=True)
    assert prompt_ids(Vocabulary(tokenizer), chat, {}, positions=500) == whole


def test_bytes_that_were_not_text_are_refused_by_their_place():
    question = "a 1 café".encode("latin-1").decode(errors="surrogateescape")
    with pytest.raises(ValueError, match=r"not valid text at '\\udce9.*UTF-8"):
        prompt_ids(Vocabulary(load("qwen3")[1]), [{"role": "user", "content": question}], {})
