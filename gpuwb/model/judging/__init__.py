"""Verdicts from what the actions measured."""

from gpuwb.model.judging.steps import judge_again

__all__ = ["judge_again"]
