"""Constrained output: response formats, required tool calls and reasoning budgets."""

from mlx_driver.backends.grammar.constraint import Constraint
from mlx_driver.backends.grammar.planner import Plan, Planner

__all__ = ["Constraint", "Plan", "Planner"]
