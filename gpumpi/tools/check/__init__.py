"""gpumpi-check: sends checked data along every path that a job could take here."""

from gpumpi.tools.check.cli import main

__all__ = ["main"]
