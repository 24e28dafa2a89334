"""Read prompts and answers from a user's data."""

from hf_copt.evaluation.data.problem import DataOptions, Problem, Unreadable
from hf_copt.evaluation.data.table import Problems

__all__ = ["DataOptions", "Problem", "Problems", "Unreadable"]
