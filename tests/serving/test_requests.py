"""What the server does with a request's options and a reply's text, and how the command refuses. No vLLM is needed."""

import json
import os
import sys
from copy import deepcopy
from types import SimpleNamespace

import pytest
from testbed import EASY, SMOL, load, run

from hf_copt.cli.main import main
from hf_copt.common.text_stream import TextStream
from hf_copt.core.config import CoptConfig, resolve_config
from hf_copt.core.events import VerdictEvent
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.share import ThinkShare
from hf_copt.serving.server.log import append_record, check_log
from hf_copt.serving.server.options import Steering, read_options
from hf_copt.serving.server.settings import live_options
from hf_copt.serving.server.templates import effort_map
from hf_copt.serving.worker import support


def test_options_are_read_from_vllm_xargs_and_from_beside_it():
    own = read_options(
        {"copt_tau_a": 0.4, "vllm_xargs": {"copt_ensure_answer": 0, "copt_return_draft": 1, "copter": 2}}
    )
    assert (own.enabled, own.return_draft, own.is_typical) == (True, True, False)
    assert own.config == {"tau_a": 0.4, "ensure_answer": False}
    assert read_options({"copt_hedge": True}).config["hedge"] is True  # and not "after 1 token"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"copt_tau_a": 1, "vllm_xargs": {"copt_tau_a": 2}}, "twice"),
        ({"extra_body": {"vllm_xargs": {"copt_tau_a": 2}}}, "top level"),
        ({"chat_template_kwargs": {"copt_enabled": False}}, "top level"),
        ({"chat_template_kwargs": {"thinking_token_budget": 4}}, "'thinking_token_budget' has no effect there"),
        ({"vllm_xargs": {"thinking_token_budget": 4}}, "top level"),
        ({"extra_body": {"chat_template_kwargs": {"thinking_token_budget": 0}}}, "top level"),
        ({"chat_template_kwargs": {"thinking_budget": "few"}}, "`thinking_budget` must be a whole number"),
        ({"copt_thinking_format": {"open_marker": "a", "close_marker": "b"}}, "one value"),
        ({"reasoning": {"effort": "much"}}, "reasoning_effort"),
    ],
    ids=str,
)
def test_an_option_that_would_be_lost_is_refused(body, cause):
    with pytest.raises(ValueError, match=cause):
        read_options(body)


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning": {"effort": "xhigh"}}, "high"),
        ({"reasoning": {"summary": "auto"}, "thinking": {"type": "enabled", "budget_tokens": 2000}}, "medium"),
        ({"output_config": {"effort": "max"}, "thinking": {"type": "disabled"}}, "none"),
        ({"thinking_token_budget": 0}, "none"),
        ({"chat_template_kwargs": {"thinking_budget": 0}}, "none"),
    ],
    ids=str,
)
def test_each_route_s_effort_is_read(body, effort):
    assert read_options(body).effort == effort


@pytest.mark.parametrize(
    ("body", "cap"),
    [
        ({"chat_template_kwargs": {"thinking_budget": 4}}, 4),
        ({"chat_template_kwargs": {"reasoning_budget": 4, "max_thinking_tokens": 9}}, 4),
        ({"thinking_budget": 4}, 4),
        ({"reasoning": {"max_tokens": 4}}, 4),
        ({"thinking_budget": 4, "copt_max_thinking_tokens": 9}, 9),
        ({"chat_template_kwargs": {"thinking_budget": -1}}, None),
    ],
    ids=str,
)
def test_a_thinking_budget_by_another_name_caps_thinking(body, cap):
    assert read_options(body).config.get("max_thinking_tokens") == cap


def test_only_verdicts_that_a_request_had_no_say_in_move_the_share():
    share = ThinkShare(0.3)
    steering = Steering(
        SimpleNamespace(config=resolve_config, vocabulary=Vocabulary(load(SMOL)[1])),
        CoptConfig(gate="logprob", tau_a=share),
    )

    def threshold(**body):
        return steering.config(read_options(body)).tau_a._threshold("logprob", 0.5)

    for number in range(100):
        event = VerdictEvent(0, number % 10 >= 3, "score", None, "logprob", number / 100)
        steering.count(event, read_options({"copt_max_thinking_tokens": 9}))
    before = repr(vars(share))
    assert (threshold(), threshold(reasoning_effort="low")) == pytest.approx((0.7, 0.85), abs=0.04)
    steering.count(VerdictEvent(0, False, "cap", None), read_options({"copt_draft_max_new_tokens": 1}))
    steering.count(VerdictEvent(0, True, "score", None, "logprob", 9.0), read_options({"reasoning_effort": "none"}))
    assert repr(vars(share)) == before


def test_a_log_is_private_goes_on_after_a_cut_line_and_spoils_no_other_file(tmp_path):
    path, (trace,) = tmp_path / "log.jsonl", run("qwen3", [EASY]).traces
    check_log(path)
    append_record(path, trace, {"sampled": False})
    line = path.read_text()
    path.write_text(line + line[:30])
    check_log(path)
    append_record(path, trace, {"sampled": True})
    assert json.loads(path.read_text().splitlines()[-1])["sampled"]
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0
    path.write_text(trace.to_json())
    with pytest.raises(ValueError, match="not a log"):
        check_log(path)
    assert path.read_text() == trace.to_json()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_a_log_that_others_can_read_is_made_private_or_gets_no_record(tmp_path, monkeypatch):
    path, (trace,) = tmp_path / "log.jsonl", run("qwen3", [EASY]).traces
    uses = (check_log, lambda path: append_record(path, trace, {"sampled": True}))
    for use in uses:  # the second file is one that logrotate has made
        path.write_text("")
        path.chmod(0o664)
        use(path)
        assert path.stat().st_mode & 0o777 == 0o600

    path.write_text("notes")
    path.chmod(0o644)
    with pytest.raises(ValueError, match="not a log"):
        check_log(path)
    assert path.stat().st_mode & 0o777 == 0o644

    def of_another_user(*_):
        raise PermissionError

    path.write_text("")
    monkeypatch.setattr(os, "fchmod", of_another_user)
    for use in uses:
        with pytest.raises(PermissionError, match="others can open it"):
            use(path)
    assert path.read_text() == ""


def only(*efforts):
    return f"{{% if reasoning_effort not in {efforts} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


@pytest.mark.parametrize(
    ("template", "want"),
    [
        ("", {}),
        ("Reasoning: {{ reasoning_effort }}", {"minimal": "low", "xhigh": "high", "max": "high"}),
        (
            "{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }}",
            {"minimal": "low", "xhigh": "max"},
        ),
        (only("low", "medium", "xhigh"), {"none": "low", "minimal": "low", "high": "xhigh", "max": "xhigh"}),
        (only("none", "high"), dict.fromkeys(("minimal", "low", "medium", "xhigh", "max"), "high")),
        (only("brief", "long"), {}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_renders(template, want):
    tokenizer = deepcopy(load("qwen3")[1])
    tokenizer.chat_template = template + tokenizer.chat_template
    assert effort_map(Vocabulary(tokenizer), "qwen3", {}) == want


@pytest.mark.parametrize(
    "xargs", [{"copt_preset": __file__}, {"copt_gate": "os:getcwd"}, {"copt_step": "x"}, {"copt_calibrated_for": "x"}]
)
def test_a_request_names_no_file_no_function_and_no_marks(xargs):
    with pytest.raises(ValueError, match=next(iter(xargs))):
        read_options({"vllm_xargs": xargs})


def test_streamed_text_is_the_whole_text_and_holds_back_what_may_start_a_stop_string():
    text, tokenizer = "Two 日本語 🙂 and so", load(SMOL)[1]
    stream = TextStream(tokenizer)
    pieces = [stream.add([token], hold=["🙂 any", "so?"]) for token in tokenizer.encode(text)]
    assert [piece for piece in pieces if "🙂" in piece] == ["🙂 and"]
    assert ("".join(pieces), stream.add([], last=True)) == (text.removesuffix("so"), "so")


def test_another_release_of_vllm_is_refused_with_the_public_interfaces_as_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.350.0"))
    with pytest.raises(ValueError, match=r"this is vLLM 0\.350\.0.*public interfaces"):
        support.check_version()


def test_a_share_and_a_threshold_exclude_each_other():
    assert live_options({"think_share": 0.3})["tau_a"].share == 0.3
    with pytest.raises(ValueError, match="--tau-a"):
        live_options({"think_share": 0.3, "tau_a": 1.0})


def test_without_vllm_the_command_names_the_extra(monkeypatch, capsys):
    monkeypatch.setattr(support, "find_spec", lambda name: None)
    assert main(["serve", "some/model", "--port", "1"]) == 2
    assert "hf-copt[vllm]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--audit", "5"], "0.05 is 5%"),
        (["--grader", "exact"], "no effect"),
        (["--shadow", "--grader", "x"], "no grader"),
    ],
)
def test_a_wrong_flag_of_the_audit_is_refused_before_anything_loads(flags, cause, capsys):
    assert main(["serve", "some/model", *flags]) == 2
    assert cause in capsys.readouterr().err
