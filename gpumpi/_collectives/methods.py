# cython: language_level=3
"""What is fixed about each of mpi4py's buffer collectives."""

import hashlib
import inspect
from typing import Any

from mpi4py import MPI

from gpumpi._collectives.mirror import Form
from gpumpi._collectives.roles import Roles

# The methods of `Roles`. Those from `reduce` on combine their inputs.
ROLES = (
    *("bcast", "gather", "scatter", "allgather", "alltoall", "neighbor_allgather", "neighbor_alltoall"),
    *("reduce", "allreduce", "scan", "exscan", "reduce_scatter", "reduce_scatter_block"),
)


def name_from(*facts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7]) + 1


class Method:
    name: str
    kind: int  # the same on each rank
    plain: Any  # mpi4py's own
    nonblocking: Any  # and its nonblocking form
    role: int
    form: Form
    uses_of: Any
    parameters: list[str]
    buffers: int  # they are the first parameters
    root_at: int  # among the parameters, or past them
    op_at: int
    blocking: bool
    persistent: bool
    reduces: bool
    along_edges: bool
    equal_blocks: bool
    may_hand_over: bool  # every CUDA-aware library takes it

    def __init__(self, owner: type, name: str, variant: str) -> None:
        """`name` is the blocking form's; `variant` is the method's own."""
        self.name, self.kind, self.plain = variant, name_from(variant), inspect.unwrap(getattr(owner, variant))
        self.nonblocking = inspect.unwrap(getattr(owner, f"I{name.lower()}"))
        self.form = "v" if name.endswith("v") else "w" if name.endswith("w") else ""
        role = name.lower().removesuffix(self.form)
        self.role, self.uses_of = ROLES.index(role), getattr(Roles, role)
        self.parameters = list(inspect.signature(self.plain).parameters)[1:]
        self.buffers = len([each for each in self.parameters if each.endswith("buf")])
        self.root_at, self.op_at = [[*self.parameters, each].index(each) for each in ("root", "op")]
        self.blocking, self.persistent = variant == name, variant.endswith("_init")
        self.reduces, self.along_edges = "op" in self.parameters, owner is MPI.Topocomm
        self.equal_blocks = not self.form and not self.along_edges
        self.may_hand_over = not self.reduces and not self.along_edges

    def takes(self, positional: int, keywords: dict[str, Any]) -> bool:
        """Whether those keywords may follow so many arguments, and complete the buffers."""
        index: int
        found: int = 0
        for index in range(positional, len(self.parameters)):
            if self.parameters[index] in keywords:
                found += 1
            elif index < self.buffers:
                return False
        return found == len(keywords)
