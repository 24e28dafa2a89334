"""The manual's links, and the example that has logic of its own."""

import re

import torch
from scripted import byte_tokenizer, say
from testbed import ROOT
from transformers import TextStreamer

import hf_copt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken, listed = [], set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
            target = (page.parent / path).resolve() if path else page
            listed |= {target} if page == PAGES[0] else set()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
    assert set(PAGES[1:]) <= listed


def test_the_streaming_example_keeps_characters_whole(capsys):
    page = (ROOT / "docs" / "generate.md").read_text(encoding="utf-8")
    example = re.search(r"^drafts = .*?(?=^model\.generate)", page, re.MULTILINE | re.DOTALL)[0]
    names = {"TextStreamer": TextStreamer, "tokenizer": byte_tokenizer(), "hf_copt": hf_copt, "torch": torch}
    exec(example, names)
    say({"draft": "海 é 🙂"}, reject=False, listener=names["show"])
    assert capsys.readouterr().out == "海 é 🙂\n"
