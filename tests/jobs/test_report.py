"""The report at the end of a job."""

import json
import re

import pytest

TITLE = "gpumpi's report on"
NO_ARRAY = "gave gpumpi no device array"


def tables_of(job, ranks="2 of 2"):
    """By the title of their first column, as rows of cells."""
    assert job.stderr.count(TITLE) == 1 and TITLE not in job.stdout, job.stderr
    title, *texts = job.stderr[job.stderr.index(TITLE) :].strip().split("\n\n")
    assert f" {ranks} ranks" in title
    tables = {}
    for text in texts:
        titles, rule, *lines = text.splitlines()
        columns = [slice(*dashes.span()) for dashes in re.finditer("-+", rule)]
        tables[titles[columns[0]].strip()] = [[line[column].strip() for column in columns] for line in lines]
    return tables


def number(cell):
    return int(cell.replace(",", ""))


def totals(tables, call):
    """Its paths, count and bytes."""
    rows = [row for row in tables["Call"] if row[0] == call]
    return {row[1] for row in rows}, sum(number(row[2]) for row in rows), sum(number(row[5]) for row in rows)


def test_calls_of_every_kind_are_counted_if_one_rank_asks(run):
    """Only rank 1 has the setting. Rank 0 calls `Finalize`, and rank 1 just ends."""
    first = """
    import os, mpi4py.MPI
    if mpi4py.MPI.COMM_WORLD.rank:
        os.environ["GPUMPI_REPORT"] = "on"
    """
    source = """
    import from_c

    support.choose_gpu()
    source, target, host = support.device(support.pattern(1000)), support.blank(1000), numpy.zeros(10)
    exchange("staged")
    comm.Sendrecv_replace(host, peer)
    MPI.Request.Waitall([comm.Irecv(target, peer), comm.Isend([source, 300, MPI.BYTE], peer)])
    requests = [comm.Recv_init(target, peer), comm.Send_init(source, peer)]
    for _ in range(3):
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
    for request in requests:
        request.Free()
    comm.Allreduce(source, target)
    comm.Bcast(host.view("u1") if comm.rank else source[:80])
    comm.bcast(source)
    comm.sendrecv([support.blank(5000)], peer)
    from_c.call("Allreduce", source, target, 100, from_c.BYTE, MPI.MAX, comm)
    request = from_c.make(MPI.Request, "Irecv", *from_c.row(target), peer, 0, comm)
    from_c.call("Send", *from_c.row(source), peer, 0, comm)
    from_c.call("Wait", from_c.at(request), from_c.IGNORE)
    queue = gpumpi.on_stream(comm)
    queue.Sendrecv(source, peer, 0, target, peer)
    queue.Free()
    support.assert_holds(target, support.pattern(1000))
    report(gpumpi.stats()["sent"])
    if comm.rank == 0:
        MPI.Finalize()
    """
    job = run(source, first=first, env={"EMULATOR_MPS": 1})
    tables, large = tables_of(job), 5 * 16384 + 24
    assert totals(tables, "Comm.Sendrecv") == ({"staged"}, 4, 8 * large)
    assert totals(tables, "Comm.Sendrecv_replace") == ({""}, 2, 0)
    ways, count, nbytes = totals(tables, "Comm.Allreduce")
    assert (count, nbytes) == (2, 4000) and ways <= {"mapped", "host"}
    expected = {
        "Comm.Isend": (2, 600),
        "Comm.Send_init": (2, 0),
        "Prequest.Startall": (6, 12000),
        "Request.Waitall": (8, 0),
        "Comm.Bcast": (2, 80),
        "Comm.bcast": (2, 3000),
        "Comm.sendrecv": (2, 20000),
        "MPI_Allreduce": (2, 400),
        "MPI_Irecv": (2, 2000),
        "MPI_Send": (2, 2000),
        "MPI_Wait, MPI_Test": (2, 0),
        "StreamQueue.Sendrecv": (2, 4000),
        # Neither the calls that `sendrecv` is made of nor those of gpumpi's end are the program's.
        "Comm.isend": (0, 0),
        "Comm.Iallreduce": (0, 0),
    }
    assert {call: totals(tables, call)[1:] for call in expected} == expected
    assert totals(tables, "StreamQueue.Sendrecv")[0] == {"queue"} and "pickle" in totals(tables, "Comm.bcast")[0]
    seconds = [(float(row[3]), float(row[4])) for row in tables["Call"]]
    assert [total for total, _ in seconds] == sorted((total for total, _ in seconds), reverse=True)
    assert seconds[0][0] > 0 and all(total >= slowest for total, slowest in seconds)
    paths, sent = {row[0]: row[1:] for row in tables["Path"]}, json.loads(job.stdout)
    for protocol in "eager", "staged":
        in_stats = [sum(rank[protocol][key] for rank in sent) for key in ("messages", "bytes")]
        assert [*map(number, paths[f"{protocol} messages"])] == in_stats
    assert paths["arrays in pickles"] == paths["staged collectives"] == ["1", ""]
    assert ["collective: another rank has declined", "1"] in tables["Fallback"]
    assert "device arrays on all of its ranks" in job.stderr and "uppercase" in job.stderr
    assert NO_ARRAY not in job.stderr


@pytest.mark.emulated
@pytest.mark.parametrize(
    "variables, cures",
    [
        (
            {},
            ["Start MPS", "Raise GPUMPI_MAPPED_LIMIT", "Allocate with cudaMalloc", "Import gpumpi before"],
        ),
        (
            {"MPI4PY_RC_THREAD_LEVEL": "single", "GPUMPI_PINNED_LIMIT": 0, "EMULATOR_FAIL": "cuModuleLoadData+"},
            ["Raise GPUMPI_PINNED_LIMIT", "Leave mpi4py.rc", "Run gpumpi-info"],
        ),
    ],
)
def test_each_fallback_brings_its_cure(run, variables, cures):
    first = """
    import os, mpi4py.MPI
    early = mpi4py.MPI.COMM_WORLD.Dup()
    if early.rank:
        os.environ["GPUMPI_MAPPED_LIMIT"] = "0"
    """
    source = """
    for kind in "device", "async":
        array = support.place(kind, support.pattern(support.LARGE))
        with forcing("p2p"):
            for _ in range(3):
                comm.Sendrecv(array, peer, 0, support.blank(support.LARGE), peer)
    early.Bcast(array)
    """
    job = run(source, first, env={"GPUMPI_REPORT": 1} | variables)
    lines = [line for (line,) in tables_of(job)["What to change"]]
    assert len(lines) == len(cures) and all(map(str.startswith, lines, cures)), job.stderr


def test_the_flag_tells_of_a_gpu_whose_arrays_never_came(launch):
    """Without threads the ranks keep no other private communicator."""
    source = """
    import cupy, mpi4py
    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI
    comm = MPI.COMM_WORLD
    if comm.rank:
        comm.Send(cupy.zeros(10).get(), 0)
        raise SystemExit
    comm.Recv(bytearray(80), 1)
    """
    job = launch.script(source, before=["-m", "gpumpi", "--report"])
    tables = tables_of(job)
    assert totals(tables, "Comm.Send") == totals(tables, "Comm.Recv") == ({""}, 1, 0)
    assert set(tables) == {"Call", "What to change"} and NO_ARRAY in tables["What to change"][0][0]


def test_an_uncaught_exception_leaves_nobody_waiting(launch):
    source = """
    from gpumpi import MPI
    MPI.COMM_WORLD.Barrier()
    assert MPI.COMM_WORLD.rank == 0, "rank 1 fails"
    """
    ending = launch.script(source, env={"GPUMPI_REPORT": 1}, check=False)
    assert ending.returncode and totals(tables_of(ending), "Comm.Barrier") == ({""}, 2, 0)
    aborting = launch.script(source, before=["-m", "gpumpi", "--report"], check=False)
    assert aborting.returncode and "rank 1 fails" in aborting.stderr and TITLE not in aborting.stderr


@pytest.mark.emulated
@pytest.mark.parametrize("variables, ranks", [({}, "2 of 2"), ({"GPUMPI_PROTOCOLS": "eager"}, "1 of 2")])
def test_a_job_without_a_gpu_does_not_start_cuda(launch, variables, ranks):
    """With `eager` alone, the other ranks need not have gpumpi, so rank 0 cannot ask them."""
    source = """
    import mpi4py
    mpi4py.rc.initialize = False
    from cuda.bindings import driver
    from mpi4py import MPI
    MPI.Init()
    MPI.COMM_WORLD.allreduce(1)
    MPI.Finalize()
    assert driver.cuDeviceGetCount()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
    """
    tables = tables_of(launch.script(source, before=["-m", "gpumpi", "--report"], env=variables), ranks)
    assert set(tables) == {"Call"} and [row[:3] for row in tables["Call"]] == [["Comm.allreduce", "", ranks[0]]]


def test_without_the_setting_no_call_is_wrapped(launch):
    source = """
    import sys
    from gpumpi import MPI
    assert type(vars(MPI.Comm)["Send"]).__module__ == "gpumpi" and "gpumpi._boundary.timing" not in sys.modules
    """
    assert launch.script(source, ranks=None).stderr == ""


def test_a_serializer_of_the_program_never_sees_objects_of_gpumpi(run):
    first = """
    import mpi4py.MPI
    mpi4py.MPI.pickle.__init__(lambda value: 1 / 0, lambda data: 1 / 0)
    """
    source = """
    exchange("shared")
    gpumpi.on_stream(comm).Free()
    MPI.Finalize()
    """
    assert totals(tables_of(run(source, first, env={"GPUMPI_REPORT": "on"})), "Comm.Sendrecv")[1] == 4


def test_an_intercommunicator_has_no_cure(run):
    source = "MPI.COMM_SELF.Create_intercomm(0, comm, peer).Allreduce(cupy.ones(10), cupy.ones(10))"
    tables = tables_of(run(source, env={"GPUMPI_REPORT": "on", "EMULATOR_OWN_GPUS": 1}))
    assert ["collective: the communicator is an intercommunicator", "2"] in tables["Fallback"]
    assert "wrap" not in str(tables.get("What to change"))
