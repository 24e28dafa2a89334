"""Read prompts and answers from a user's data."""

from hf_copt.evaluation.problems.table import DataOptions, Problem, Problems

__all__ = ["DataOptions", "Problem", "Problems"]
