"""`ask` and `chat`."""

import io
import json
import re
import subprocess
import sys

import pytest
from scripted import byte_tokenizer
from slow_reference import assert_same
from testbed import CONFIRMING, EASY, HARD, MODELS, OPTIONS, load, run
from transformers import GenerationMixin

import hf_copt
from hf_copt.api.interactive.live import LiveView
from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.cli.flags import COPT_FLAGS
from hf_copt.cli.main import main
from hf_copt.core.config import OPTION_NAMES
from hf_copt.core.events import TokenEvent
from hf_copt.engine import running

FLAGS = ["--model", str(MODELS / "qwen3"), "--tau-a", "0.01", "--tau-r", "0.003", "--max-new-tokens", "160"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def section(text, title):
    return re.search(rf"^{title}[^\n]*\n(.*?)\n\n(Score|Answer|Tokens)", text, re.DOTALL | re.MULTILINE)[1]


@pytest.mark.parametrize("tau_a", ["inf", "-inf"])
def test_what_is_shown_is_the_trace(name, tau_a):
    trace = hf_copt.ask(HARD, load(name)[0], show=(stream := io.StringIO()), **OPTIONS | {"tau_a": tau_a})
    text = stream.getvalue()
    assert_same([trace], run(name, [HARD], tau_a=tau_a).traces)
    assert (section(text, "Draft"), section(text, "Answer")) == (trace.draft, trace.answer)
    assert f"kappa_a = {trace.kappa_a:.4g}" in text
    assert f"Tokens   {trace.total_tokens} " in text
    assert ("accepted" if trace.accepted else "rejected") in text
    assert trace.accepted or re.sub(r"\[\[|\]\]", "", section(text, "Thinking")) == trace.thinking


def test_thinking_is_marked_where_the_draft_was_visible(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = {}
    for tau_r, stream in (("-inf", io.StringIO()), ("inf", io.StringIO()), ("Infinity", Terminal())):
        hf_copt.ask(HARD, load("qwen3")[0], show=stream, **OPTIONS | {"tau_a": "-inf", "tau_r": tau_r})
        shown[tau_r] = stream.getvalue()
    # The test-bed models end a step with ";" when they can see a draft.
    assert "[[" not in section(shown["-inf"], "Thinking")
    assert re.fullmatch(r"[^;]*\[\[.*;.*\]\]", section(shown["inf"], "Thinking"), re.DOTALL)
    assert "\x1b" not in shown["inf"]
    assert "\x1b[36m;" in shown["Infinity"]


def test_model_text_is_whole_characters_and_never_markup():
    tokenizer, stream = byte_tokenizer(()), io.StringIO()
    view = LiveView(stream, tokenizer, ["\n\nFinal answer:"], True)
    for token in tokenizer.encode("é😀 Fine [red]\x1b]0;x\x07\x9b2J\r\u202e.\n\nFinal answer"):
        view(TokenEvent(0, "thinking", token, marker=False, visible=False))
    assert stream.getvalue().partition("\n")[2] == r"é😀 Fine [red]\x1b]0;x\x07\x9b2J\r\u202e."


def test_json_prints_only_the_trace(capsys):
    assert main(["ask", EASY, "--json", *FLAGS]) == 0
    assert json.loads(capsys.readouterr().out) == run("qwen3", [EASY]).traces[0].to_dict()


def test_chat_passes_on_answers_but_no_thinking(monkeypatch, capsys):
    chats, prompt = [], TransformersBackend.prompt_ids
    monkeypatch.setattr(
        TransformersBackend, "prompt_ids", lambda self, chat: chats.append(list(chat)) or prompt(self, chat)
    )
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{HARD}\n\n{EASY}\n/exit\nunread\n"))
    assert main(["chat", "--json", *FLAGS, "--tau-a", "-inf"]) == 0
    first, _ = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["thinking"]
    assert [message["content"] for message in chats[1]] == [HARD, first["answer"], EASY]


@pytest.mark.parametrize(("flags", "kept"), [([], 1), (["--no-prompt-cache"], 0)])
def test_chat_keeps_one_prompt_cache_unless_told_not_to(flags, kept, monkeypatch):
    caches, generate = [], GenerationMixin.generate

    def spy(*args, **options):
        if options.get("custom_generate") == "copt":
            caches.append(options.get("prompt_cache"))
        return generate(*args, **options)

    monkeypatch.setattr(GenerationMixin, "generate", spy)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{EASY}\n{EASY}\n"))
    assert main(["chat", "--json", *FLAGS, "--max-new-tokens", "40", *flags]) == 0
    assert len(caches) == 2 and len(set(caches) - {None}) == kept


@pytest.mark.parametrize(
    ("name", "flags", "guesses"),
    [
        ("qwen3", [], 4),
        ("qwen3", ["--prompt-lookup-num-tokens", "0"], None),
        ("qwen3_5", [], None),
        ("gpt_oss", [], None),
        ("gpt_oss", ["--prompt-lookup-num-tokens", "2"], 2),
    ],
)
def test_the_commands_guess_tokens_where_that_pays(name, flags, guesses, monkeypatch):
    seen, factory = [], running.stepper_factory

    def note(request, *args, **options):
        seen.append(request.generation_config.prompt_lookup_num_tokens)
        return factory(request, *args, **options)

    monkeypatch.setattr(running, "stepper_factory", note)
    assert main(["ask", EASY, "--json", *FLAGS, "--model", str(MODELS / name), *flags]) == 0
    assert seen == [guesses]


def test_a_steering_hook_has_the_effect_that_it_has_in_generate():
    def steer(module, args, output):
        output[:, -1] += 0.3 * output[:, -1].roll(1, -1)

    model = load("qwen3")[0]
    with model.model.layers[0].register_forward_hook(steer):
        assert hf_copt.ask(HARD, model, **OPTIONS) == run("qwen3", [HARD]).traces[0]


def test_ctrl_c_exits_cleanly(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(LiveView, "_verdict", interrupt)
    assert main(["ask", EASY, *FLAGS]) == 130
    assert "Traceback" not in capsys.readouterr().err


def test_ctrl_c_during_the_imports_exits_cleanly():
    script = """
import sys, _hf_copt_command
class Interrupt:
    def find_spec(self, name, *_):
        if name == "torch":
            raise KeyboardInterrupt
sys.meta_path.insert(0, Interrupt())
sys.exit(_hf_copt_command.main())"""
    done = subprocess.run(
        [sys.executable, "-c", script, "ask", "Why?", "--model", "none"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (130, "\n")


def test_a_model_without_a_template_takes_one_bare_question():
    backend = TransformersBackend.open(MODELS / "qwen3", None, None, "cpu", "auto", False)
    backend.tokenizer.chat_template = None
    assert backend.prompt_ids([{"role": "user", "content": EASY}]) == backend.tokenizer.encode(EASY + "\n")
    with pytest.raises(ValueError, match="no chat template"):
        hf_copt.ask(EASY, backend.model, tokenizer=backend.tokenizer, system="Be brief.")


def test_template_arguments_reach_the_template(capsys):
    main(["ask", EASY, *FLAGS, "--template-arg", "enable_thinking=False"])
    assert "CopT did not run" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "Give some text"),
        (["q", "--tau-a", "nan"], "`tau_a` must be a number"),
        (["q", "--preset", "gsm8"], "Did you mean 'gsm8k'"),
        (["q", "--temperature", "0", "--top-p", "0.9"], "no effect on greedy"),
        (["q", "--top-p", "95"], "between 0 and 1"),
    ],
)
def test_bad_options_are_refused_before_the_model_loads(tmp_path, capsys, arguments, message):
    assert main(["ask", *arguments, "--model", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_model_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no model folder"):
        hf_copt.ask(EASY, tmp_path / "none")


def test_every_copt_option_is_a_flag():
    assert {*COPT_FLAGS, "calibrated_for", "auto_lookup"} == set(OPTION_NAMES)


@pytest.mark.parametrize("command", ["ask", "chat", "eval", "calibrate"])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"\n  hf-copt {command} " in capsys.readouterr().out


def test_a_confirmed_draft_is_shown_as_the_answer(toy_confirm):
    trace = hf_copt.ask(HARD, load("qwen3")[0], show=(stream := io.StringIO()), **OPTIONS | CONFIRMING)
    text = stream.getvalue()
    assert trace.confirmed and section(text, "Answer") == trace.draft
    assert f"confirmed the draft's result, {trace.result}," in text and "markers -" not in text
