"""Read the code blocks of the manual, and run them as a reader would."""

import re
import shlex
import subprocess

from testbed import ROOT

from hf_copt.cli.main import main

HOW_TO = ROOT / "docs" / "how-to"
MODEL_NAMES = r"HuggingFaceTB/SmolLM[\w.-]+|Qwen/Qwen[\w.-]+"


def blocks(page, *languages):
    """The language and the code of each block in one of these languages."""
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def arguments(line):
    """Those of the `hf-copt` command on this line of a script, or None if there is none."""
    found = re.match(r"(?:\.venv/bin/)?hf-copt (.*)|accelerate launch .* -m hf_copt (.*)", line)
    return found and shlex.split(found[1] or found[2], comments=True)


def run_script(code):
    """`hf-copt` runs in this process, which has already imported torch. The shell runs the other lines."""
    for index, part in enumerate(re.split(r"^((?:\.venv/bin/)?hf-copt .*)$", code, flags=re.MULTILINE)):
        if index % 2:
            assert main(arguments(part)) == 0, part
        else:
            subprocess.run(["bash", "-ec", part], check=True)


def follow(page, model, changes=None):
    """Run the page's blocks in turn with `model` in place of those that it names, and return its variables.

    `changes` maps further patterns, each of which must occur, to what takes their place.
    """
    changes, names = {MODEL_NAMES: str(model), **(changes or {})}, {"__name__": "__main__"}
    found = blocks(page, "python", "sh")
    assert all(any(re.search(pattern, code, re.MULTILINE) for _, code in found) for pattern in changes)
    for language, code in found:
        for pattern, replacement in changes.items():
            code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
        if language == "sh":
            run_script(code)
        else:
            exec(compile(code, page.name, "exec"), names)
    return names
