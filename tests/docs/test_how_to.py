"""The README and the how-to pages run as they are written, on small models."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from manual import HOW_TO, blocks, follow
from scripted import Script, byte_tokenizer
from testbed import EASY, HARD, MODELS, ROOT, SMOL, load, run, sums
from tiny_models import build, config_of

import hf_copt
from hf_copt.api.pipeline import CoptPipeline

TINY = MODELS / "qwen3"
TEMPLATE = (TINY / "chat_template.jinja").read_text()
SHORT = {r"max_new_tokens=\d+": "max_new_tokens=48"}

pytestmark = pytest.mark.filterwarnings("ignore:preset='fast' has no calibration")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def speller(tmp_path):
    """The folder of a random model that, unlike the trained ones, can read and write any text."""
    model = build("llama", vocab_size=263, max_position_embeddings=4096, pad_token_id=256, eos_token_id=258)
    model.save_pretrained(tmp_path / "speller")
    byte_tokenizer(template="{{ tools or '' }}" + TEMPLATE).save_pretrained(tmp_path / "speller")
    return tmp_path / "speller"


def test_each_page_starts_with_code_and_has_a_test():
    tests = Path(__file__).read_text() + (ROOT / "tests/serving/server/test_manual.py").read_text()
    for page in HOW_TO.glob("*.md"):
        assert f'HOW_TO / "{page.name}"' in tests
        language, code = blocks(page, "python", "sh", "shell")[0]
        assert language != "shell" and code in page.read_text(encoding="utf-8").partition("\n## ")[0], page.name


def test_readme(capsys):
    names = follow(ROOT / "README.md", TINY, {r"^python3 -m venv .*": ""})
    trace = names["result"]["trace"]
    assert trace.answer and capsys.readouterr().out.endswith(f"{trace.answer}\n{trace.thinking_tokens}\n")


def test_generate():
    names = follow(HOW_TO / "generate.md", TINY, SHORT)
    assert names["trace"].answer and names["guard"].reasons == [None] and names["cache"].used_bytes
    assert transformers.GenerationConfig.from_pretrained("my-model").copt_config == {"preset": "fast"}


def test_many_prompts():
    names = follow(HOW_TO / "many-prompts.md", TINY, SHORT)
    assert len(names["out"]) == len(names["outputs"]) == len(names["recorder"].traces) == 3
    assert names["message"]["content"] == names["result"]["trace"].answer != ""


def test_nightly_job():
    replies = follow(HOW_TO / "nightly-job.md", TINY)["replies"]
    assert [reply["id"] for reply in replies] == ["T-1", "T-2"]
    page = (HOW_TO / "nightly-job.md").read_text(encoding="utf-8")
    assert [field for field in replies[0] if f"`{field}`" not in page] == []


def test_evaluate():
    summary = follow(HOW_TO / "evaluate.md", TINY)["summary"]
    assert summary["settings"]["prompts"] == 3 and Path("run/report.html").exists()


def test_calibrate():
    """The trained models can only add up digits, and a calibration needs answers that mean something."""
    Path("sums.txt").write_text("\n".join(question for question, _ in sums(30)))
    follow(HOW_TO / "calibrate.md", TINY, {r"--data prompts.txt": "--data sums.txt --grader math"})
    assert len(Path("prompts.txt").read_text().splitlines()) == 30
    careful, bolder = (hf_copt.CoptConfig(preset=name) for name in ("calibration.json", "bolder.json"))
    assert careful.calibrated_for == bolder.calibrated_for is not None


def test_tool_loop(speller, monkeypatch, capsys):
    """The model is made to call a tool wrongly and rightly in one turn, and then to answer."""
    calls = [{"name": "items_in_stock", "arguments": {name: "Kettle"}} for name in ("item", "product")]
    written = [f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]
    turns = iter(["\n".join(["Let me look.", *written, ""]), "Yes, we have 12."])
    unscripted = CoptPipeline.__call__

    def scripted(pipe, chat, **options):
        script = Script(pipe.tokenizer, [{"draft": next(turns)}])
        return unscripted(pipe, chat, logits_processor=[script], tau_a=torch.inf, **options)

    monkeypatch.setattr(CoptPipeline, "__call__", scripted)
    chat = follow(HOW_TO / "tool-loop.md", speller)["chat"]
    refusal, result = (message["content"] for message in chat if message["role"] == "tool")
    assert "'item'" in refusal and result == "12" and chat[1]["content"] == "Let me look."
    assert capsys.readouterr().out == "Yes, we have 12.\n"


def test_long_documents(speller):
    out = follow(HOW_TO / "long-documents.md", speller, SHORT)["out"]
    assert sum(window.kept for window in out.windows[0]) == 3 < len(out.windows[0])


def test_images(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    parts = "(m.content | map(attribute='text', default='<image>') | join)"
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    transformers.LlavaProcessor(
        images, tokenizer, 4, "default", TEMPLATE.replace("m.content", parts), num_additional_image_tokens=1
    ).save_pretrained(tmp_path / "llava")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **vision),
        text_config=config_of("llama", vocab_size=264, pad_token_id=256, eos_token_id=258),
        image_token_index=263,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    red, blue = (follow(HOW_TO / "images.md", tmp_path / "llava", SHORT | {'"red"': f'"{c}"'}) for c in ("red", "blue"))
    assert red["out"].traces[0].draft != blue["out"].traces[0].draft


@pytest.mark.hosts
def test_grammar():
    # outlines compiles its mask kernel, which would need a C++ compiler and take longer than the tests.
    with torch.compiler.set_stance("force_eager"):
        result = follow(HOW_TO / "grammar.md", SMOL, SHORT)["result"]
    assert isinstance(json.loads(result["trace"].answer)["left"], int)


@pytest.mark.hosts
def test_other_programs():
    names = follow(HOW_TO / "other-programs.md", TINY, SHORT | {r"tools=\[\]": "tools=[], max_steps=1"})
    direct = names["model"].generate(**names["inputs"], custom_generate="copt", preset="fast", max_new_tokens=48)
    assert torch.equal(names["out"], direct) and names["recorder"].traces


@pytest.mark.hosts
def test_streaming_chat(monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    from gradio_client import Client

    changes = {
        r'preset="fast"': "tau_a=0.01",
        r"^(gr.*)\.launch\(\)": r"app = \1\napp.launch(prevent_thread_lock=True)",
    }
    names = follow(HOW_TO / "streaming-chat.md", TINY, changes)
    try:
        (trace,) = run("qwen3", [HARD], tau_r=0.4).traces
        shown = [text.strip() for text in names["respond"](HARD, [])]
        assert shown.index(trace.draft) < shown.index("*Thinking…*") and shown[-1] == trace.answer != trace.draft

        client = Client(names["app"].local_url, verbose=False)
        first, second = (client.predict(question, api_name="/respond") for question in (EASY, HARD))
        assert first == run("qwen3", [EASY]).traces[0].answer
        model, tokenizer = load("qwen3")
        assert second == list(hf_copt.chat([EASY, HARD], model, tokenizer=tokenizer, tau_a=0.01))[1].answer
    finally:
        names["app"].close()
