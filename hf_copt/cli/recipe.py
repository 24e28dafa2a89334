"""`hf-copt recipe`."""

import argparse
import json

from hf_copt.cli.flags import add_copt_flags, given
from hf_copt.common.terminal import printable

EXAMPLES = """examples:
  hf-copt recipe build copt-recipe
  hf-copt recipe push OWNER/copt --private
  hf-copt recipe attach my-model --preset calibration.json --max-thinking-tokens 2048"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    actions = parser.add_subparsers(dest="action", required=True)

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary)

    build = action("build", "write a recipe that needs only torch and transformers")
    build.add_argument("directory", metavar="DIR", help="a new folder, or an earlier build to update")
    push = action("push", "upload that recipe to the Hub")
    push.add_argument("repo_id", metavar="REPO", help="OWNER/NAME; created if need be")
    push.add_argument("--private", action="store_true", help="create it as private, and refuse a public one")
    attach = action("attach", "add that recipe and the given options to a model's folder")
    attach.add_argument("model_dir", metavar="MODEL_DIR", help="a folder from save_pretrained or `hf download`")
    add_copt_flags(attach)


def run(args: argparse.Namespace) -> None:
    # These import torch, which `--help` should not wait for.
    from hf_copt.recipes.folders import attach_recipe, build_recipe
    from hf_copt.recipes.hub import push_recipe

    arguments = given(args, "action")
    if args.action == "attach":
        stored = attach_recipe(**arguments)
        report = (
            f"{args.model_dir} now runs CopT on plain generate() when it is loaded with trust_remote_code=True.\n"
            f"Stored options: {json.dumps(stored) if stored else 'none'}"
        )
    else:
        name = build_recipe(**arguments) if args.action == "build" else push_recipe(**arguments)
        report = f"Use it as: model.generate(..., custom_generate={name!r}, trust_remote_code=True)"
    print(printable(report))
