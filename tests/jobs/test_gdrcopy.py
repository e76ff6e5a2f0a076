"""Short blocking messages on a library that has GDRCopy. On a GPU, they need a CUDA-aware library over UCX."""

import json

import pytest

from tests import launching

ENV = {"EMULATOR_OWN_GPUS": 1, "EMULATOR_TOUCHABLE": 1, "GPUMPI_CUDA_AWARE": "yes", "GPUMPI_GDRCOPY": "yes"}
START = """
    support.warm_up(comm)

    def paths(send, receive, sent, room=None, step=1, kind="device"):
        values = support.pattern(sent, sent)
        whole = numpy.full((room or sent) * step, support.BLANK, "u1")
        if not comm.rank:
            whole[: sent * step : step] = values
        array, status = support.place(kind, whole), MPI.Status()
        cupy.cuda.Device().synchronize()
        counts = support.Counts()
        receive(array[::step], status) if comm.rank else send(array[: sent * step : step])
        whole[: sent * step : step] = values
        support.assert_holds(array, whole)
        assert not comm.rank or status.Get_count() == sent
        return "".join(counts.messages("received" if comm.rank else "sent"))

    blocking = lambda array: comm.Send(array, 1), lambda array, status: comm.Recv(array, 0, 0, status)
"""


@pytest.fixture
def job(run, request):
    if launching.is_hydra() == request.config.getoption("--gpu"):
        pytest.skip("needs MPICH on the emulated GPU, or Open MPI with UCX on a real one")
    return lambda source, **env: json.loads(run(START + source, env=ENV | env).stdout)


def test_only_short_contiguous_blocking_messages_are_given_to_the_library(job):
    source = """
    nonblocking = lambda array: comm.Isend(array, 1).Wait(), lambda array, status: comm.Irecv(array, 0).Wait(status)
    found = [paths(*blocking, size) for size in (1, 223, 224, 225, 4096, 4097)]
    found += [paths(*blocking, 8, room) for room in (4096, 4097)]
    found += [paths(*blocking, 8, step=2), paths(*blocking, 8, kind="managed"), paths(*nonblocking, 8)]
    queue = gpumpi.on_stream(comm)
    found.append(paths(*blocking, 8))
    queue.Free()
    report(found)
    """
    sender, receiver = job(source)
    assert sender[:5] == receiver[:5] == ["aware"] * 5 and sender[5] == receiver[5] not in ("aware", "eager")
    assert (sender[6:8], receiver[6:8]) == (["aware", "aware"], ["aware", "eager"])
    assert sender[8:] == receiver[8:] == ["eager"] * 4


@pytest.mark.parametrize("env", [{"GPUMPI_GDRCOPY": "no"}, {"GPUMPI_PROTOCOLS": "^aware"}], ids=["absent", "barred"])
def test_otherwise_they_are_eager(job, env):
    assert job("    report(paths(*blocking, 8))", **env) == ["eager"] * 2


def test_a_busy_stream_comes_first(job):
    source = """
    import threading
    array, counts = support.blank(8), support.Counts()
    array.fill(1)  # loading its kernel would wait for the gate; zeros need none
    with support.Gate() as gate:
        array.fill(7 if comm.rank else 9)
        threading.Timer(0.2, gate.open).start()
        comm.Recv(array, 0) if comm.rank else comm.Send(array, 1)
    report([array.tolist(), counts.messages("received" if comm.rank else "sent")])
    """
    assert job(source) == [[[9] * 8, {"eager": 1}]] * 2


def test_a_long_message_for_a_short_array_is_an_error_and_its_send_ends(job):
    source = """
    errors = []
    for room in 8, 223, 224, 4096:
        whole = support.blank(support.LARGE)
        cupy.cuda.Device().synchronize()
        try:
            comm.Recv(whole[:room], 0) if comm.rank else comm.Send(whole, 1)
        except MPI.Exception as error:
            errors.append(error.Get_error_class() == MPI.ERR_TRUNCATE)
        assert (whole[room:].get() == support.BLANK).all()
        comm.Barrier()
    report([errors, paths(*blocking, 8)])
    """
    assert job(source) == [[[], "aware"], [[True] * 4, "aware"]]


def test_the_send_ends_although_the_receiver_ends_with_its_error(job):
    source = """
    report(0)
    array = support.blank(16 if comm.rank else support.LARGE)
    cupy.cuda.Device().synchronize()
    with pytest.raises(MPI.Exception) if comm.rank else contextlib.nullcontext():
        comm.Recv(array, 0) if comm.rank else comm.Send(array, 1)
    """
    assert job("    import contextlib, pytest" + source) == [0, 0]


def test_an_open_device_tells_of_gdrcopy(run):
    source = """
        from gpumpi._library import awareness
        awareness.GDRCOPY_DEVICE, before = os.path.abspath("gdrdrv"), awareness.uses_gdrcopy()
        with open("gdrdrv", "w"):
            report([before, awareness.uses_gdrcopy()])
    """
    assert json.loads(run(source, ranks=None).stdout) == [[False, True]]
