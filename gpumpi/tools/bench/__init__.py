"""gpumpi-bench: benchmarks in the manner of the OSU suite."""

from gpumpi.tools.bench.cli import main
from gpumpi.tools.bench.messages import ping_pong_latency

__all__ = ["main", "ping_pong_latency"]
