# cython: language_level=3
"""Makes a plan from the mirrors of a call's arguments, which take every spec that mpi4py takes."""

import operator
from typing import Any

from cython.cimports.gpumpi._collectives import c_roles
from mpi4py import MPI

from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.datatypes import type_plans
from gpumpi._collectives.elements import kernel_codes
from gpumpi._collectives.methods import Method
from gpumpi._collectives.mirror import Mirror
from gpumpi._collectives.plan import Plan, Side, Unsuited, plan_for, require, side_of
from gpumpi._collectives.staging import Staging
from gpumpi._core.team import Team


class Proposal:
    """A persistent request asks for a plan at each start, so what the program may free or change is read only once."""

    method: Method
    staging: Staging
    sent: Mirror | None
    received: Mirror | None
    root: int
    counts: list[int] | None
    codes: tuple[int, int]
    element_size: int
    edges: tuple[list[int], list[int], bool]

    def __init__(self, method: Method, comm: Any, staging: Staging) -> None:
        """Raises `Unsuited`, as `plan` does."""
        mirror: Mirror
        self.method, self.staging = method, staging
        for mirror in staging.by_name.values():
            require(not mirror.has_leftover() or len(mirror.use.absent) > 0)
            if mirror.use.name == "sendbuf" or (mirror.use.name == "buf" and mirror.use.reads):
                self.sent = mirror
            else:
                self.received = mirror
        try:
            self.root = operator.index(staging.arguments.get("root", 0))
            if method.role == c_roles.REDUCE_SCATTER:
                self.counts = [operator.index(count) for count in staging.arguments.get("recvcounts")]  # type: ignore[union-attr]
        except (TypeError, OverflowError):
            require(False)
        if method.along_edges:
            self.edges = (*comm.inoutedges, comm.topology == MPI.CART)
        elif method.reduces:
            self._read_reduction()

    def _read_reduction(self) -> None:
        datatypes = [mirror.datatype for mirror in self.staging.by_name.values()]
        op = self.staging.arguments.get("op", MPI.SUM)
        require(len(datatypes) > 0 and isinstance(op, MPI.Op))
        require(type_plans.get(datatypes[0]) is type_plans.get(datatypes[-1]))
        datatype = type_plans.from_code(datatypes[0]) if isinstance(datatypes[0], str) else datatypes[0]
        codes = kernel_codes(datatype, op)
        if codes is None:
            raise Unsuited("no kernel does this reduction")
        self.codes, self.element_size = codes, datatype.size

    def plan(self, team: Team) -> Plan:
        plan: Plan = plan_for(self.method, team, self.staging, self.root)
        if self.method.reduces:
            self._reduce(plan)
        elif self.method.along_edges:
            require(self.sent is not None and self.received is not None)
            plan.along_edges(_side(self.sent), _side(self.received), self.edges[0], self.edges[1], self.edges[2])  # type: ignore[arg-type]
        else:
            plan.move(_side(self.sent), _side(self.received))
        return plan

    def _reduce(self, plan: Plan) -> None:
        role: int = self.method.role
        rank: int = plan.team.rank
        target: Buffer | None = None if self.received is None else self.received.all_blocks()
        source: Buffer | None = target if self.sent is None else self.sent.all_blocks()
        gets_result: bool = rank == self.root if role == c_roles.REDUCE else role != c_roles.EXSCAN or rank > 0
        require(source is not None and (target is not None or not gets_result))
        assert source is not None
        require(gets_result or target is None or target.nbytes == source.nbytes)
        plan.element, plan.operation = self.codes
        plan.in_place = self.sent is None
        plan.reduce(source, target if gets_result else None, self.element_size, self.counts)


def _side(mirror: Mirror | None) -> Side | None:
    if mirror is None:
        return None
    if mirror.use.form == "" and not mirror.use.absent and mirror.use.blocks:
        return side_of([mirror.all_blocks()])
    return side_of(mirror.block_buffers())
