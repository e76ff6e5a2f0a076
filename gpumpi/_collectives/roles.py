"""What each collective reads and writes on this rank."""

from typing import Any

from mpi4py import MPI

from gpumpi._collectives.mirror import Form, Use, is_in_place
from gpumpi._collectives.staging import Staging


class Roles:
    """This rank's part in one call."""

    def __init__(self, comm: Any, arguments: dict[str, Any], form: Form) -> None:
        self.comm, self.form = comm, form
        inter, root = comm.Is_inter(), arguments.get("root", 0)
        self.peers: int = MPI.Intercomm(comm).remote_size if inter else comm.size
        self.is_root: bool = root == (MPI.ROOT if inter else comm.rank)
        self.is_member: bool = not inter or root not in (MPI.ROOT, MPI.PROC_NULL)
        self.in_place = is_in_place(arguments.get("sendbuf", 0))

    def sends(self, blocks: int = 1, form: Form = "") -> list[Use]:
        return [Use("sendbuf", True, False, blocks, form)]

    def receives(self, blocks: int = 1, form: Form = "") -> list[Use]:
        return [Use("recvbuf", self.in_place, True, blocks, form)]

    def along_edges(self, name: str, neighbours: list[int]) -> list[Use]:
        absent = tuple([index for index, rank in enumerate(neighbours) if rank == MPI.PROC_NULL])
        return [Use(name, name == "sendbuf", name == "recvbuf", len(neighbours), self.form, absent)]

    def bcast(self) -> list[Use]:
        return [Use("buf", self.is_root, not self.is_root)] * (self.is_root or self.is_member)

    def gather(self) -> list[Use]:
        return self.sends() * self.is_member + self.receives(self.peers, self.form) * self.is_root

    def scatter(self) -> list[Use]:
        return self.sends(self.peers, self.form) * self.is_root + [Use("recvbuf", False, True)] * self.is_member

    def allgather(self) -> list[Use]:
        return self.sends() + self.receives(self.peers, self.form)

    def alltoall(self) -> list[Use]:
        return self.sends(self.peers, self.form) + self.receives(self.peers, self.form)

    def reduce(self) -> list[Use]:
        return self.sends() * self.is_member + self.receives() * self.is_root

    def allreduce(self) -> list[Use]:
        return self.sends() + self.receives()

    scan = reduce_scatter = allreduce

    def exscan(self) -> list[Use]:
        """Rank 0 gets no result, but mpi4py and the library may still want a buffer for it."""
        return [*self.sends(), Use("recvbuf", self.in_place, self.comm.rank > 0)]

    def reduce_scatter_block(self) -> list[Use]:
        return self.sends(self.comm.size) + self.receives(self.comm.size if self.in_place else 1)

    def neighbor_allgather(self) -> list[Use]:
        return self.sends() + self.along_edges("recvbuf", self.comm.inedges)

    def neighbor_alltoall(self) -> list[Use]:
        sources, destinations = self.comm.inoutedges
        return self.along_edges("sendbuf", destinations) + self.along_edges("recvbuf", sources)


def staging_for(uses: list[Use], arguments: dict[str, Any], reduces: bool, stream: object) -> Staging:
    # mpi4py reads a broadcast's buffer even on a rank that takes no part.
    if not uses and "buf" in arguments:
        arguments["buf"] = None
    return Staging([use for use in uses if not is_in_place(arguments[use.name])], arguments, reduces, stream)
