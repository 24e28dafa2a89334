"""JSON that fits a schema after free thinking, with outlines as `constraint_factory=`."""

import json

import pytest
import torch
from testbed import SMOL, encode, load

pytestmark = pytest.mark.hosts

SCHEMA = {"type": "object", "properties": {"left": {"type": "integer"}}, "required": ["left"]}
QUESTIONS = ["Tom has 5 apples and eats 2. How many are left?", "Ann has 9 pens and loses 4 of them. How many remain?"]


@pytest.fixture(scope="module")
def generate():
    """The test-bed models cannot spell a brace, so this takes a real one."""
    import outlines
    from outlines.backends import get_json_schema_logits_processor
    from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor

    model, tokenizer = load.__wrapped__(SMOL)  # a copy of its own: outlines changes the tokenizer
    compiled = get_json_schema_logits_processor(None, outlines.from_transformers(model, tokenizer), json.dumps(SCHEMA))

    def generate(constrained=True, **options):
        factory = (lambda: OutlinesCoreLogitsProcessor(compiled.index, "torch")) if constrained else None
        # outlines compiles its mask kernel, which would need a C++ compiler and take longer than the tests.
        with torch.compiler.set_stance("force_eager"):
            return model.generate(
                **encode(tokenizer, QUESTIONS),
                custom_generate="copt",
                constraint_factory=factory,
                max_new_tokens=128,
                max_thinking_tokens=24,
                return_dict_in_generate=True,
                **options,
            ).traces

    return generate


def fits(text):
    value = json.loads(text)
    return list(value) == ["left"] and isinstance(value["left"], int)


def test_draft_and_answer_are_json_and_thinking_is_free(generate):
    options = {"tau_a": -torch.inf, "show_draft": "never"}
    free = generate(constrained=False, draft_max_new_tokens=4, **options)
    for trace, unconstrained in zip(generate(**options), free, strict=True):
        assert not trace.accepted and trace.completed
        assert fits(trace.draft) and fits(trace.answer)
        assert trace.thinking == unconstrained.thinking != ""


@pytest.mark.parametrize("tau_a", [torch.inf, -torch.inf])
def test_sampled_answers_are_json_whatever_the_verdict(generate, tau_a):
    torch.manual_seed(0)
    for trace in generate(tau_a=tau_a, do_sample=True, temperature=0.7, top_k=20):
        assert trace.accepted == (tau_a > 0) and trace.completed and fits(trace.answer)
