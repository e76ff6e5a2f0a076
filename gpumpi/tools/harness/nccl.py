"""Gives NCCL all calls that it can take, or none, whatever a job would choose."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpumpi import MPI
from gpumpi.tools.harness.counting import counting
from gpumpi.tools.harness.internals import ANY_SIZE, cliques, job, limits, settings
from gpumpi.tools.harness.memory import Device


@contextmanager
def using_nccl(is_used: bool) -> Iterator[None]:
    """All ranks of the block's calls must enter it."""
    usual = limits.nccl_between_nodes, limits.nccl_within_node
    limits.nccl_between_nodes = limits.nccl_within_node = 0 if is_used else ANY_SIZE
    try:
        yield
    finally:
        limits.nccl_between_nodes, limits.nccl_within_node = usual


def nccl_obstacle(comm: MPI.Comm, device: Device) -> str | None:
    """Collective. It starts NCCL on these ranks, or says why that cannot be done."""
    forbidden, identities = zip(*comm.allgather((settings.nccl is False, device.gpu.identity)), strict=True)
    if any(forbidden) or not job.tokens:
        return "GPUMPI_NCCL is off" if any(forbidden) else job.no_tokens_reason
    if comm.size == 1 or (len(set(identities)) < comm.size and not limits.nccl_is_forced):
        return "it needs several ranks, with a GPU each"
    with using_nccl(True), counting(comm) as counts:
        comm.Bcast([device.incoming[:4], MPI.BYTE])
    reasons = [*cliques.refused.values(), *counts["left_to_library"], "another way took the call"]
    return None if counts["collectives"]["nccl"] else comm.bcast(reasons[0])
