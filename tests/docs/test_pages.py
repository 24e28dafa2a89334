"""The manual's links, commands and generated parts."""

import json
import re
import runpy
from dataclasses import fields
from typing import get_args

from manual import arguments, blocks
from surface import documented, surface
from testbed import ROOT

import hf_copt
from hf_copt.cli.main import parse
from hf_copt.core.trace import FinishReason, ThinkingEnd, Verdict

README = ROOT / "README.md"
PAGES = [ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("docs/how-to/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken, listed = [], set()
    for page in (README, *PAGES):
        prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            listed |= {target} if page == README else set()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
    assert set(PAGES) <= listed


def test_every_command_in_the_manual_has_only_flags_that_exist():
    scripts = [code for page in (README, *PAGES) for _, code in blocks(page, "sh", "shell")]
    commands = [
        found for code in scripts for line in code.replace("\\\n", "").splitlines() if (found := arguments(line))
    ]
    assert len(commands) > 15
    for command in commands:
        assert getattr(parse(command), "vllm_flags", []) == [], command


def test_the_generated_parts_are_up_to_date():
    stale = runpy.run_path(str(ROOT / "scripts" / "update_docs.py"))["updates"]()
    assert [path.name for path in stale] == [], "Run scripts/update_docs.py."


def test_the_page_on_traces_names_every_field_and_value():
    events = [getattr(hf_copt, name) for name in hf_copt.__all__ if name.endswith("Event")]
    names = [field.name for kind in (hf_copt.CoptTrace, *events) for field in fields(kind)]
    names += [event.__name__ for event in events]
    names += [value for kind in (Verdict, ThinkingEnd, FinishReason) for value in get_args(kind)]
    page = (ROOT / "docs" / "traces.md").read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in page] == []


def test_every_name_that_the_promised_release_showed_can_still_be_found():
    old, new = json.loads((ROOT / "tests/released/b86db38/surface.json").read_bytes()), documented(surface(), ROOT)
    assert set(old["flags"]) <= set(new["flags"])
    for kind in ("members", "keywords"):
        assert {name: set(words) - set(new[kind][name]) for name, words in old[kind].items()} == {
            name: set() for name in old[kind]
        }
