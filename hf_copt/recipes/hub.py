"""Upload the recipe to a repository on the Hub."""

from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo

from hf_copt import __version__
from hf_copt.recipes.contents import CARD, FOLDER, changes, model_card


def push_recipe(repo_id: str, private: bool = False) -> str:
    """Upload a self-contained recipe in one commit, and return the repository's full name.

    The repository is created if need be. An earlier recipe in it is brought up to date, and its other files are kept,
    README.md included. The token is huggingface-hub's: `HF_TOKEN`, or that of `hf auth login`.

    Args:
        repo_id: `"owner/name"`, or `"name"` for the token's owner.
        private: Create the repository as private, and refuse one that is public.

    Raises:
        FileExistsError: The repository holds another recipe, or an edited one. Nothing is uploaded.
    """
    try:
        return _push(HfApi(), repo_id, private)
    except (FileExistsError, ValueError):
        raise
    except Exception as error:  # Connection errors are those of whichever HTTP library huggingface-hub uses.
        raise OSError(
            f"Could not upload to {repo_id!r}: {error}\nCheck the name and the connection, and log in with a token "
            "that may write (`hf auth login`)."
        ) from error


def _push(api: HfApi, repo_id: str, private: bool) -> str:
    repo_id = api.create_repo(repo_id, private=private or None, exist_ok=True).repo_id
    info = api.model_info(repo_id)
    if private and not info.private:
        raise ValueError(f"{repo_id} exists and is public. Make it private in its settings, or choose another name.")
    if operations := _operations(api, repo_id, info):
        message = f"Write the CopT recipe of hf-copt {__version__}"
        api.create_commit(repo_id, operations, commit_message=message, parent_commit=info.sha)
    return repo_id


def _operations(api: HfApi, repo_id: str, info: ModelInfo) -> list[CommitOperation]:
    paths = [PurePosixPath(file.rfilename) for file in info.siblings or ()]
    with TemporaryDirectory() as scratch:
        present = {
            path.name: Path(api.hf_hub_download(repo_id, str(path), revision=info.sha, local_dir=scratch)).read_bytes()
            for path in paths
            if path.parent == PurePosixPath(FOLDER)
        }
    planned = {f"{FOLDER}/{name}": data for name, data in changes(present, f"{repo_id}/{FOLDER}").items()}
    if PurePosixPath(CARD) not in paths:
        planned[CARD] = model_card(repo_id)
    return [
        CommitOperationDelete(path) if data is None else CommitOperationAdd(path, data)
        for path, data in planned.items()
    ]
