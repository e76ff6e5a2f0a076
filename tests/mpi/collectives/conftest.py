import pytest

# The protocol that is forced, and the ways that reductions and other calls then take.
ROUTES = {
    "mapped": ("p2p", "mapped", "mapped"),
    "host": ("shared", "host", "host"),
    "messages": ("staged", "shares", "exchange"),
    "nodes": ("staged", "shares", "exchange"),
}


@pytest.fixture
def own_collectives():
    from gpumpi._collectives.ordering import sequences
    from gpumpi._core.job import job

    if not sequences.active or job.aware_collectives or job.spans_nodes:
        pytest.skip("needs gpumpi's own collectives on one node")


@pytest.fixture(params=ROUTES)
def route(request, world, monkeypatch):
    """Every call takes that route, and a reduction in messages takes several rounds."""
    from gpumpi._collectives.limits import limits
    from gpumpi._runtime import forcing
    from tests.mpi.collectives.ways import Route, on_nodes
    from tests.mpi.support import usable

    name, (protocol, *ways) = request.param, ROUTES[request.param]
    if not usable(protocol) or (name in ("messages", "nodes") and world.size == 1):
        pytest.skip(f"{name} cannot be taken")
    sizes = {"host_side_by_side": 1 << 20, "host_in_turns": 1 << 20, "staged": 0, "scratch": 1536, "narrow": 1000}
    for limit, size in (sizes | {"own_message": 1000, "turns": 2}).items():
        monkeypatch.setattr(limits, limit, size)
    comm = on_nodes(world, monkeypatch) if name == "nodes" else world.Dup()
    with forcing(protocol):
        yield Route(name, comm, *ways)
    comm.Free()


@pytest.fixture
def without_outboxes(route, monkeypatch):
    """The route's communicator. Its outboxes hold nothing, so a call is `mapped` only on the arrays themselves."""
    from gpumpi._device.gpu import gpus
    from gpumpi._memory.pools import DevicePool, pools
    from tests.mpi.support import blank

    if route.comm.size == 1:
        pytest.skip("needs a peer")
    route.comm.Bcast(blank(1))
    monkeypatch.setitem(pools.outboxes, gpus.latest, DevicePool("outbox", 0, 0, 0))
    return route.comm
