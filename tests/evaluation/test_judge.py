"""The grader `judge`, with a real model that is made to prefer Yes or No."""

import copy
import json

import pytest
import scripted
from evaluations import ROWS, evaluate, results

from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.evaluation.graders.judge import Judge

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}{# <think></think> #}"
)
OPTIONS = {"rows": ROWS[:4], "methods": [], "grader": "judge", "batch_size": 2}


@pytest.fixture
def judge(tmp_path):
    """A folder with a judge that has random weights."""
    model = copy.deepcopy(scripted.model())
    model.config.max_position_embeddings = 2048
    model.save_pretrained(tmp_path / "judge")
    scripted.byte_tokenizer(template=TEMPLATE).save_pretrained(tmp_path / "judge")
    return tmp_path / "judge"


@pytest.mark.parametrize("word", ["Yes", "No", "yes", "no"])
def test_the_verdict_is_the_likelier_word_after_an_empty_thought(judge, word):
    backend, fed = TransformersBackend.open(judge, None, None, "cpu", "auto", False), []

    def prefer(module, args, logits):
        logits[..., backend.tokenizer.encode("x")[0]] += 200
        logits[..., backend.tokenizer.encode(word)[0]] += 100
        logits[..., backend.tokenizer.encode("No" if word.lower() == "yes" else "Yes")[0]] += 50

    backend.model.lm_head.register_forward_hook(prefer)
    backend.model.model.embed_tokens.register_forward_hook(lambda _, args, out: fed.extend(args[0][0].tolist()))
    assert Judge(backend, {}).same(["Same?", "Are they the same?"]) == [word.lower() == "yes"] * 2
    assert backend.tokenizer.decode(fed).rstrip().endswith("</think>")


def test_verdicts_are_stored_resumed_and_called_model_graded(judge, tmp_path, monkeypatch):
    asked, limit = [], [2]

    def same(self, prompts):
        if len(asked) >= limit[0]:
            raise KeyboardInterrupt
        asked.extend(prompts)
        texts = [prompt.split("Reply: ")[1].split("\n\n")[:2] for prompt in prompts]
        return [reply.endswith(f" {expected.removeprefix('Correct answer: ')}.") for reply, expected in texts]

    monkeypatch.setattr(Judge, "same", same)
    exact = evaluate(tmp_path / "run", **OPTIONS | {"grader": "exact"})
    with pytest.raises(KeyboardInterrupt):
        evaluate(tmp_path / "run", judge_model=judge, **OPTIONS)
    limit[0] = 100
    summary = evaluate(tmp_path / "run", judge_model=judge, **OPTIONS)
    assert len(asked) == len(set(asked)) == len((tmp_path / "run" / "verdicts.jsonl").read_text().splitlines())
    assert summary["methods"] == exact["methods"]
    assert "model-graded" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["judge_passed_test"]


def test_a_judge_that_guesses_is_reported_and_gives_no_verdict(judge, tmp_path):
    with pytest.warns(UserWarning, match="judge failed a simple test"):
        evaluate(tmp_path / "run", judge_model=judge, **OPTIONS | {"rows": ROWS[:1]})
    assert results(tmp_path / "run")[0]["attempts"]["draft"]["unreadable"] is True


def test_a_judge_that_cannot_answer_is_refused_before_any_reply(tmp_path, calls):
    with pytest.raises(ValueError, match="cannot spell Yes and No"):
        evaluate(tmp_path, **OPTIONS)
    with pytest.raises(ValueError, match="no effect without --grader judge"):
        evaluate(tmp_path, judge_model="other")
    assert calls == []


@pytest.mark.filterwarnings("ignore:The (grader|judge|model cannot)")
@pytest.mark.parametrize("able", [True, False])
def test_the_default_grader_gives_free_text_to_a_judge_that_passes_its_test(judge, tmp_path, monkeypatch, able):
    monkeypatch.setattr(Judge, "same", lambda self, prompts: [not (able and "Rome" in each) for each in prompts])
    rows = [row | {"answer": "Add the digits up, and say what they come to."} for row in ROWS[:2]]
    options = OPTIONS | {"rows": rows, "grader": "auto"}
    with pytest.warns(UserWarning, match="could read no answer"):  # The test bed cannot spell a verdict.
        evaluate(tmp_path / "run", **options)
    summary = evaluate(tmp_path / "run", judge_model=judge, **options)
    assert ("judge failed" in " ".join(summary["notes"])) is not able
    assert ("judge failed" in " ".join(summary["conclusion"]["findings"])) is not able
    drafts = [row["attempts"]["draft"] for row in results(tmp_path / "run")]
    assert [(draft["correct"], draft["unreadable"]) for draft in drafts] == [(able, not able)] * 2
