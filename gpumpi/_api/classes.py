"""The classes of `gpumpi.MPI` that are put together from the other modules here, and `gpumpi.wrap`."""

from typing import Any, NoReturn, TypeVar

from mpi4py import MPI

from gpumpi._api import collectives, through_host
from gpumpi._api.buffered import add_buffer_methods
from gpumpi._api.guards import guard_hints, guard_methods
from gpumpi._api.messages import Probes
from gpumpi._api.pickled import Pickled
from gpumpi._api.point_to_point import PointToPoint
from gpumpi._api.requests import Prequest
from gpumpi._api.substitution import Predefined, Replacing, adopt, adopt_results
from gpumpi._objects.hook import route_methods
from gpumpi._p2p.exchange import exchange
from gpumpi._p2p.matching import communicators
from gpumpi._streams.lifetime import queues

FROM_HANDLES = ("fromhandle", "fromint", "f2py")
AnyComm = TypeVar("AnyComm", bound=MPI.Comm)


class Comm(PointToPoint, Probes, Pickled, Predefined, MPI.Comm, metaclass=Replacing):
    __slots__ = ()

    def Free(self) -> None:
        exchange.flush(self)
        if not communicators.put_off_free(self):
            super().Free()

    def Set_info(self, info: MPI.Info) -> None:
        super().Set_info(info)
        if (communicator := communicators.find(self)) is not None:
            communicator.any_tag = None

    def Abort(self, errorcode: int = 0) -> NoReturn:
        queues.abort()
        super().Abort(errorcode)

    def Disconnect(self) -> None:
        exchange.flush(self)
        super().Disconnect()


class Intracomm(Comm, MPI.Intracomm):
    __slots__ = ()


class Topocomm(Intracomm, MPI.Topocomm):
    __slots__ = ()


class Cartcomm(Topocomm, MPI.Cartcomm):
    __slots__ = ()


class Graphcomm(Topocomm, MPI.Graphcomm):
    __slots__ = ()


class Distgraphcomm(Topocomm, MPI.Distgraphcomm):
    __slots__ = ()


class Intercomm(Comm, MPI.Intercomm):
    __slots__ = ()


class Datatype(Predefined, MPI.Datatype, metaclass=Replacing):
    __slots__ = ()


class Op(Predefined, MPI.Op, metaclass=Replacing):
    __slots__ = ()

    Reduce_local = collectives.Reduce_local


class Win(Predefined, MPI.Win, metaclass=Replacing):
    __slots__ = ()


class File(Predefined, MPI.File, metaclass=Replacing):
    __slots__ = ()


class Session(Predefined, MPI.Session, metaclass=Replacing):
    __slots__ = ()


collectives.add_collectives(
    Comm, MPI.Comm, "Bcast", "Gather", "Gatherv", "Scatter", "Scatterv", "Allgather", "Allgatherv"
)
collectives.add_collectives(Comm, MPI.Comm, "Alltoall", "Alltoallv", "Alltoallw")
collectives.add_collectives(Comm, MPI.Comm, "Reduce", "Allreduce", "Reduce_scatter", "Reduce_scatter_block")
collectives.add_collectives(Intracomm, MPI.Intracomm, "Scan", "Exscan")
collectives.add_collectives(Topocomm, MPI.Topocomm, "Neighbor_allgather", "Neighbor_allgatherv")
collectives.add_collectives(Topocomm, MPI.Topocomm, "Neighbor_alltoall", "Neighbor_alltoallv", "Neighbor_alltoallw")
route_methods(Comm, MPI.pickle, "bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce")
route_methods(Intracomm, MPI.pickle, "scan", "exscan")
route_methods(Topocomm, MPI.pickle, "neighbor_allgather", "neighbor_alltoall")

adopt_results(
    Comm, "Idup", "Idup_with_info", "Create", "Split", "Split_type", "Shrink", "Ishrink", "Get_parent", "Join"
)
adopt_results(Comm, "Ibarrier", "Barrier_init")
adopt_results(Intracomm, "Create_group", "Create_from_group", "Create_cart", "Create_graph", "Create_dist_graph")
adopt_results(
    Intracomm, "Create_dist_graph_adjacent", "Create_intercomm", "Spawn", "Spawn_multiple", "Accept", "Connect"
)
adopt_results(Cartcomm, "Sub")
adopt_results(Intercomm, "Create_from_groups", "Merge")
adopt_results(Datatype, "fromcode")
for cls in (Comm, Datatype, Op, Win, File, Session):
    adopt_results(cls, *FROM_HANDLES)

guard_hints(Comm, "Set_info", "Dup", "Dup_with_info", "Idup", "Idup_with_info", "Split_type")
guard_hints(Intracomm, "Create_from_group", "Create_dist_graph", "Create_dist_graph_adjacent")
guard_hints(Intercomm, "Create_from_groups")
guard_methods(Comm, "Iagree")
guard_methods(Win, "Create", "Attach", "Detach")
through_host.add_file_methods(File)
through_host.add_packing_methods(Datatype)
through_host.add_window_methods(Win)
through_host.add_partitioned_methods(Comm, Prequest)
add_buffer_methods(Comm, MPI.Comm)
add_buffer_methods(Session, MPI.Session)


def wrap(comm: AnyComm, *, exclusive: bool = False) -> AnyComm:
    """The same communicator, taking device arrays. Its requests may be given to plain mpi4py.

    `exclusive` makes this call collective. It lets collectives run on the GPU though gpumpi has not seen the
    communicator being made, and promises that no rank will make one of them from C while others use Python.
    """
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"expected an mpi4py communicator, got {type(comm).__name__}")
    if comm:
        exchange.flush(comm)
        communicators.get(comm).has_twin = True
        if exclusive:
            collectives.make_exclusive(comm)
    kind: Any = next(each for each in type(comm).__mro__ if each.__module__ == "mpi4py.MPI")
    return adopt(kind(comm))
