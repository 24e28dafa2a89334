"""Decide whether a reply gives the expected answer."""

from hf_copt.evaluation.graders.grader import Grader

__all__ = ["Grader"]
