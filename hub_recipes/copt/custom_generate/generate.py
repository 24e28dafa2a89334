# SPDX-License-Identifier: Apache-2.0
"""CopT (arXiv 2605.20075) and ParallelComp (arXiv 2502.14317), from the installed hf-copt."""

# Outside a `try`, transformers would advise `pip install hf_copt`, and that name on PyPI is not this project's.
try:
    from hf_copt.engine.strategies import recipe as generate
except ImportError as error:
    raise ImportError(
        f"This recipe needs hf-copt ({error}). Run `pip install .` in its repository, or use a self-contained recipe "
        "from `hf-copt recipe build`."
    ) from error

__all__ = ["generate"]
