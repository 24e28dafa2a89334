"""Write what the imported hf-copt stores into a release's folder: `record_release.py tests/released/COMMIT`.

Add `log.jsonl` to it from `hf-copt serve --preset fast --audit 1 --log log.jsonl`, after eight requests.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from surface import documented, surface
from testbed import EASY, EXIT_TEXT, HARD, MODELS, ROOT, run, sums

import hf_copt

ROWS = [{"question": question, "answer": total} for question, total in sums(4, seed=3)]
SETTINGS = {"grader": "exact", "max_new_tokens": 160, "device": "cpu", "progress": False}
FAST = {"preset": "fast", "gate": "logprob", "early_exit_text": EXIT_TEXT}
# By the suffix of a run's folder and of its calibration. bdd3f79 had only the first, and cb71651 the first two.
RUNS = {"": {"preset": "gsm8k"}, "_entropy": {"gate": "entropy", "gates": ["logprob"]}, "_fast": FAST}
MIXED_GATE = {"gate": "mixed", "tau_a": 0.3, "self_check_text": "sum a 1 b 2", "self_check_answers": ["3", "4"]}


def record(folder):
    folder.mkdir()
    sections = ",\n".join(
        f"{json.dumps(key)}: {json.dumps(value)}" for key, value in documented(surface(), ROOT).items()
    )
    (folder / "surface.json").write_text(f"{{\n{sections}\n}}\n")

    calls = [([EASY, HARD], {}), ([EASY], {"max_new_tokens": 4})]
    calls += [([EASY, HARD], options | {"tau_r": None}) for options in (MIXED_GATE, FAST)]
    traces = [trace for questions, options in calls for trace in run("qwen3", questions, **options).traces]
    (folder / "traces.jsonl").write_text("".join(f"{trace.to_json()}\n" for trace in traces))

    for suffix, options in RUNS.items():
        kept, out = folder / f"run{suffix}", folder / f"calibration{suffix}.json"
        hf_copt.evaluate(MODELS / "qwen3", ROWS, kept, **SETTINGS, **options)
        hf_copt.calibrate(run=kept, out=out, max_risk=0.7, gate=options.get("gate", "kappa"))
        for path in kept.iterdir():
            if path.suffix not in (".json", ".jsonl"):
                path.unlink()

    with TemporaryDirectory() as scratch:
        shutil.make_archive(folder / "recipe", "xztar", hf_copt.build_recipe(scratch), "custom_generate")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
