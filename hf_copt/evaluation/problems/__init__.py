"""Read prompts and answers from a user's data."""

from hf_copt.evaluation.problems.problem import DataOptions, Problem
from hf_copt.evaluation.problems.table import Problems

__all__ = ["DataOptions", "Problem", "Problems"]
