"""Makes each driver call of an exchange fail in turn, on one of two ranks. Runs on the emulated device.

A call must deliver the right bytes or raise, and the other rank must come through too.
Every run starts cold, so the calls that are made only at first use fail as well.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import itertools
import json
import re
import signal
import sys
import tempfile
from pathlib import Path

import emulated_driver
import from_c
import numpy as np
import support
from interrupts import interruptibly

import gpumpi
from gpumpi import MPI
from gpumpi._collectives.limits import limits
from gpumpi._collectives.ordering import sequences
from gpumpi._copying.copier import copiers
from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._device.gpu import gpus
from gpumpi._library.originals import unpatched, unpatched_class
from gpumpi._memory.disposal import disposal
from gpumpi._memory.granules import may_lend
from gpumpi._memory.pools import pools
from gpumpi._memory.remote import mappings, pairs
from gpumpi._objects.out_of_band import out_of_band
from gpumpi._p2p.peers import peers
from gpumpi._p2p.protocols.registry import PROTOCOLS
from gpumpi._runtime import forcing
from gpumpi._staging import files

DRIVER_SOURCE = (Path(__file__).parents[1] / "emulator" / "native" / "driver.cpp").read_text()
FUNCTIONS = sorted(set(re.findall(r"(?:ENTRY|ENTRY_AS|EARLY)\((cu\w+)", DRIVER_SOURCE)))
# These surround other calls or poll, so there are very many of them, all alike.
REPETITIVE = {"cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuEventQuery", "cuStreamQuery"}
REPETITIVE |= {"cuStreamIsCapturing", "cuThreadExchangeStreamCaptureMode", "cuMemGetInfo"}
COLLECTIVES = (
    "bcast",
    "allreduce",
    "chunks",
    "granules",
    "average",
    "alltoall",
    "iallgather",
    "beside_host",
    "interrupted_collectives",
)
WAYS = {"p2p": ["mapped", "chunked"], "shared": ["host", "fan_out"]}
CHUNK = 4096
SIZE = 2 * CHUNK + 24
SECONDS_PER_RUN = 10
files.CHUNK_SIZE = CHUNK
STAGED = ("files", "packing", "windows", "partitions")
plain = unpatched(MPI.COMM_WORLD)
comm, Request = MPI.COMM_WORLD, unpatched_class(MPI.Request)
limits.host_side_by_side, limits.chunk = 256 << 10, 64 << 10
peer = 1 - comm.rank


class Run:
    """One pass through a scenario. It goes on after an error, as its peer does."""

    def __init__(self, seed):
        self.seeds, self.errors = itertools.count(100 * seed, 2), []
        self.was_repeated, self.checks = False, []

    def arrays(self, size=SIZE, step=1, kind="device"):
        """What this rank sends, where it receives, and a check that the peer's bytes are there."""
        seed = next(self.seeds)
        source, target = (
            support.device(support.pattern(size * step, seed + comm.rank)),
            support.blank(size * step, kind),
        )
        expected = np.full(size * step, support.BLANK, np.uint8)
        expected[::step] = support.pattern(size * step, seed + peer)[::step]
        return source[::step], target[::step], lambda: support.assert_holds(target, expected)

    @contextlib.contextmanager
    def attempt(self, errors=(gpumpi.DeviceError, MemoryError)):
        try:
            yield
        except errors as error:
            self.errors.append(str(error))

    def interruptibly(self, call, *arguments):
        interrupted, result = interruptibly(call, *arguments)
        if interrupted:
            self.errors.append("interrupted")
        return result

    def one_way(self, source, target, check):
        with self.attempt():
            support.transfer(comm, source, target)
            if comm.rank:
                check()

    def blocking(self):
        arrays = self.arrays()
        for each in (arrays, arrays, self.arrays(64), self.arrays(step=2), self.arrays(kind="host")):
            self.one_way(*each)

    def nonblocking(self):
        posted = []
        for tag, (source, target, check) in enumerate([self.arrays(64), self.arrays(), self.arrays(64, step=3)]):
            with self.attempt():
                posted.append((comm.Irecv(target, peer, tag), check))
            with self.attempt():
                posted.append((comm.Isend(source, peer, tag), lambda: None))
        for request, check in posted:
            with self.attempt():
                request.Wait()
                check()

    def sendrecv(self):
        source, target, check = self.arrays()
        with self.attempt():
            comm.Sendrecv(source, peer, 0, target, peer, 0)
            check()

    def replace(self):
        source, target, check = self.arrays()
        target[...] = source
        with self.attempt():
            comm.Sendrecv_replace(target, peer, 0, peer, 0)
            check()

    def matched_probe(self):
        source, target, check = self.arrays()
        with self.attempt():
            if comm.rank == 0:
                comm.Send(source, 1)
            else:
                comm.Mprobe(0).Recv(target)
                check()

    def persistent(self):
        source, target, check = self.arrays()
        requests = []
        with self.attempt():
            requests.append(comm.Recv_init(target, peer, 0))
            requests.append(comm.Send_init(source, peer, 0))
        if plain.allreduce(len(requests)) == 4:
            with self.attempt():
                MPI.Prequest.Startall(requests)
                MPI.Request.Waitall(requests)
                check()
        for request in requests:
            with self.attempt():
                request.Wait()
            request.Free()

    def host_copy(self):
        source, target, check = self.arrays()
        copy = np.zeros(SIZE, np.uint8)
        with self.attempt():
            (comm.Recv if comm.rank else comm.Send)(target if comm.rank else source, peer, host_copy=copy)
            support.assert_holds(target if comm.rank else source, copy)
            if comm.rank:
                check()

    def ordered(self):
        """`Ordered` as a member of `Segments`, on a stream of its own."""
        source, target, check = self.arrays()
        specs = []
        with self.attempt():
            specs = [gpumpi.Segments([gpumpi.Ordered(each.reshape(8, -1).T, "F")]) for each in (source, target)]
        if not plain.allreduce(bool(specs), MPI.LAND):
            return
        with self.attempt():
            comm.Sendrecv(specs[0], peer, 0, specs[1], peer, 0, stream=support.side_stream())
            check()

    def objects(self):
        source, _, _ = self.arrays()
        expected = plain.bcast(source.get())
        with self.attempt():  # the sender never raises: it leaves the data in the pickle, or tells the receiver
            if comm.rank == 0:
                comm.send([source, source[::2]], 1)
            else:
                whole, part = comm.recv(source=0)
                support.assert_holds(whole.get(), expected)
                support.assert_holds(part.get(), expected[::2])

    def small_objects(self):
        source, _, _ = self.arrays(64)
        expected, counts = plain.bcast(source.get()), support.Counts()
        for pack in lambda array: array, lambda array: [array[:8], array[::2]]:
            with self.attempt():
                if comm.rank == 0:
                    comm.send(pack(source), 1)
                else:
                    received = comm.recv(source=0)
                    support.assert_holds(
                        received[1].get() if type(received) is list else received.get()[::2], expected[::2]
                    )
        assert not counts["objects", "sent"]

    def interrupted(self):
        """Here a call does not fail: Ctrl-C comes during it. The wait is repeated, and must deliver everything."""
        arrays = [self.arrays(64), self.arrays(), self.arrays(step=2), self.arrays(kind="host")]
        requests = [comm.Irecv(target, peer) for _, target, _ in arrays]
        requests += [comm.Isend(source, peer) for source, _, _ in arrays]
        while any(requests):
            self.interruptibly(MPI.Request.Waitall, requests)
        for *_, check in arrays:
            check()

    def interrupted_collectives(self):
        source, target, check = self.arrays(256 << 10)
        total = support.device(np.arange(16 << 10) + comm.rank)
        requests = [comm.Iallreduce(MPI.IN_PLACE, total), comm.Ibcast(target if comm.rank else source)]
        while any(requests):
            self.interruptibly(MPI.Request.Waitall, requests)
        support.assert_holds(total, 2 * np.arange(16 << 10) + 1)
        if comm.rank:
            check()

    def interrupted_objects(self):
        """The object of an interrupted call may be lost. The next must arrive, with its own data."""
        first, second = (support.pattern(SIZE, next(self.seeds)) for _ in range(2))
        if comm.rank == 0:
            self.interruptibly(comm.send, support.device(first), 1, 0)
            comm.send(support.device(second), 1, 1)
            return
        status = MPI.Status()
        while comm.Probe(0, status=status) and status.tag == 0:
            if (array := self.interruptibly(comm.recv)) is not None:
                support.assert_holds(array, first)
        support.assert_holds(comm.recv(), second)
        # The buffer of a pickle that was never sent or loaded would otherwise stay until the end of the job.
        for number in list(out_of_band.ledgers[0].skipped):
            out_of_band.discard(0, *out_of_band.claim(0, [number], 1))

    def files(self):
        with tempfile.TemporaryDirectory() as folder:
            file = MPI.File.Open(MPI.COMM_SELF, f"{folder}/data", MPI.MODE_CREATE | MPI.MODE_RDWR)
            forms = [
                lambda verb, array: getattr(file, f"{verb}_at")(0, array),
                lambda verb, array: getattr(file, f"I{verb.lower()}_at")(0, array).Wait(),
                lambda verb, array: [
                    getattr(file, f"{verb}_at_all_begin")(0, array),
                    getattr(file, f"{verb}_at_all_end")(array),
                ],
            ]
            for form in forms:
                values = support.pattern(SIZE, next(self.seeds))
                source, target = support.device(values), support.blank(SIZE)
                with self.attempt():
                    form("Write", source)
                    form("Read", target)
                    support.assert_holds(target, values)
            file.Close()

    def packing(self):
        values = support.pattern(SIZE, next(self.seeds))
        for kind in ("device", "host"):
            source, packed, target = support.device(values), support.blank(SIZE, kind), support.blank(SIZE)
            with self.attempt():
                MPI.BYTE.Pack(source, packed, 0, comm)
                MPI.BYTE.Unpack(packed, 0, target, comm)
                support.assert_holds(target, values)

    def windows(self):
        values = support.pattern(SIZE, next(self.seeds))
        source, targets = support.device(values), [support.blank(SIZE), support.blank(SIZE)]
        window, request, before = MPI.Win.Allocate(SIZE, comm=comm), MPI.Request(), len(self.errors)
        window.Lock(peer)
        with self.attempt():
            window.Put(source, peer)
            window.Flush(peer)
            window.Get(targets[0], peer)
            request = window.Rget(targets[1], peer)
        for finish in (request.Wait, lambda: window.Unlock(peer)):
            with self.attempt():
                finish()
        for target in targets if len(self.errors) == before else ():
            support.assert_holds(target, values)
        window.Free()

    def partitions(self):
        """A call that has failed is repeated, since the peer waits for its partitions."""
        source, target, check = self.arrays()
        begin = comm.Precv_init if comm.rank else comm.Psend_init
        request = self.until_it_works(lambda: begin(target if comm.rank else source, 2, peer, 0))
        self.until_it_works(request.Start)
        if comm.rank == 0:
            self.until_it_works(lambda: request.Pready_range(0, 1))
        with self.attempt():
            support.until(lambda: comm.rank == 0 or request.Parrived(0))
        with self.attempt():
            request.Wait()
            if comm.rank:
                check()
        request.Free()

    def until_it_works(self, call):
        while True:
            with self.attempt():
                return call()

    def collectively(self, call, arrays, check):
        """A rank that has not taken part calls again with host arrays, since the other is waiting for it."""
        with self.attempt():
            try:
                call(*arrays)
            except (gpumpi.DeviceError, MemoryError) as error:
                if "has not taken part" in str(getattr(error, "__notes__", "")):
                    call(*(np.zeros(each.shape, each.dtype) for each in arrays))
                    self.was_repeated = True
                raise
            self.checks.append(check)
        if not plain.allreduce(self.was_repeated) and self.checks:
            with self.attempt():
                self.checks.pop()()
        self.was_repeated, self.checks = False, []

    def bcast(self):
        """Large enough for a tree or a fan-out."""
        source, target, check = self.arrays(256 << 10)
        self.collectively(comm.Bcast, [target if comm.rank else source], check if comm.rank else bool)

    def allreduce(self):
        """In place, so a wrong share would show. The array goes through a slot, and is then mapped itself."""
        array, values = support.blank(16 << 10, dtype=int), np.arange(16 << 10)
        for _ in range(2):
            array.set(values + comm.rank)
            call = functools.partial(comm.Allreduce, MPI.IN_PLACE)
            self.collectively(call, [array], lambda: support.assert_holds(array, 2 * values + 1))

    def chunks(self):
        """The array can be neither mapped nor packed whole."""
        values = np.arange(20 << 10)
        array, call = support.place("async", values + comm.rank), functools.partial(comm.Allreduce, MPI.IN_PLACE)
        self.collectively(call, [array], lambda: support.assert_holds(array, 2 * values + 1))

    def granules(self):
        """They are seen, and then lent and mapped. No descriptor stays open."""
        values, segment = np.arange(20 << 10), support.Segment(2)
        array, call = segment.array(support.GRANULE - 4096, values), functools.partial(comm.Allreduce, MPI.IN_PLACE)
        for _ in range(2):
            array.set(values + comm.rank)
            self.collectively(call, [array], lambda: support.assert_holds(array, 2 * values + 1))
        assert may_lend(256)
        segment.free()

    def average(self):
        """Beside a host array, so the library gets it widened. And then in the kernel."""
        for kind in ("device" if comm.rank else "host", "device"):
            array = support.place(kind, np.full(SIZE, 2 * comm.rank, "f2"))
            call = functools.partial(comm.Allreduce, MPI.IN_PLACE, op=gpumpi.AVG)
            self.collectively(call, [array], functools.partial(support.assert_holds, array, np.ones(SIZE, "f2")))

    def iallgather(self):
        arrays = support.device(np.full(SIZE, comm.rank)), support.blank(4 * SIZE, dtype=int)[::2]
        check = functools.partial(support.assert_holds, arrays[1], np.repeat([0, 1], SIZE))
        self.collectively(lambda *each: comm.Iallgather(*each).Wait(), arrays, check)

    def persistently(self, make, arrays, check):
        """A start that has failed is repeated."""
        requests = []
        self.collectively(lambda *each: requests.append(make(*each)), arrays, bool)
        if plain.allreduce(len(requests) and not self.errors) == 2:
            self.until_it_works(requests[0].Start)
            with self.attempt():
                requests[0].Wait()
                check()
        for request in requests:
            request.Free()

    def alltoall(self):
        array = support.device(np.repeat(2 * comm.rank + np.arange(2), 8 << 10))
        check = functools.partial(support.assert_holds, array, np.repeat(comm.rank + 2 * np.arange(2), 8 << 10))
        self.persistently(functools.partial(comm.Alltoall_init, MPI.IN_PLACE), [array], check)

    def beside_host(self):
        """Staged calls with requests, which on the other rank are the library's own."""
        source, *targets = [support.place("device" if comm.rank else "host", np.ones(SIZE)) for _ in range(3)]
        checks = [functools.partial(support.assert_holds, each, np.full(SIZE, 2.0)) for each in targets]
        self.collectively(lambda *each: comm.Iallreduce(*each).Wait(), [source, targets[0]], checks[0])
        self.persistently(comm.Allreduce_init, [source, targets[1]], checks[1])

    def from_c(self):
        """Pointers. A fault comes back as a code, whose string names it."""
        source, target, check = self.arrays()
        c, posted = from_c.Caller(), []
        for name, array in ("Irecv", target), ("Isend", source):
            with self.attempt(MPI.Exception):
                posted.append(c.request(name, *from_c.row(array), peer, 0, comm))
        before = len(self.errors)
        for request in posted:
            with self.attempt(MPI.Exception):
                c.Wait(from_c.at(request), from_c.IGNORE)
        assert all("gpumpi: " in error for error in self.errors), self.errors
        if len(self.errors) == before and len(posted) == 2:
            check()

    def into_library(self):
        """The library makes the receives, and the second's sender waits for the first's data to be fetched early."""
        arrays = [self.arrays(kind="host") for _ in range(2)]
        if comm.rank == 0:
            for source, _, _ in arrays:
                with self.attempt():
                    comm.Send(source, 1)
            return
        try:
            Request.Waitall([plain.Irecv(target, 0) for _, target, _ in arrays])
        except MPI.Exception as error:
            self.errors.append(str(error))
            return
        for *_, check in arrays:
            check()


def assert_nothing_is_left():
    def is_idle():
        with progress:
            progress.poll()
        return not job.outstanding and not any(pool["in_use"] for pool in gpumpi.stats()["pools"].values())

    support.until(is_idle)
    plain.Barrier()
    assert not comm.Iprobe(), "a stray message was sent"


def forget_the_gpu():
    # Each pop that was made to fail has left a context on the thread's stack.
    while not emulated_driver.status_of("cuCtxPopCurrent", 0):
        pass
    with progress:
        mappings.discard_all()
        disposal.finish()
    plain.Barrier()
    with progress:
        pools.close()
        for cache in (pools.outboxes, pools.scratches, pools.chunk_pools, pools.tables, copiers.all, gpus.by_ordinal):
            cache.clear()
        pairs.verdicts.clear()
        sequences.get(comm).node.out_of_reach, sequences.get(comm).node.hidden_until = False, 0
        gpus.latest, peers.get(peer).barred = None, 0
        for protocol in PROTOCOLS:
            if hasattr(protocol, "refusal"):
                protocol.refusal = None


class Sweep:
    def __init__(self, thorough):
        self.thorough, self.seeds = thorough, itertools.count()
        self.failed_calls, self.outcomes = collections.Counter(), collections.Counter()

    def run(self, scenario, victim=None, **failure):
        """Returns whether the failure was reached."""
        # On a hang or a crash, the last line tells which run it was.
        if comm.rank == 0:
            print("Run:", scenario, f"rank {victim}", failure, file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_PER_RUN, exit=True)
        forget_the_gpu()
        if scenario.startswith("interrupted"):
            failure["error"] = -signal.SIGINT
        run, before = Run(next(self.seeds)), emulated_driver.injected()
        with emulated_driver.failing(**failure) if comm.rank == victim else contextlib.nullcontext():
            getattr(run, scenario)()
        assert_nothing_is_left()
        reached, raised = plain.allreduce(np.array([emulated_driver.injected() - before, len(run.errors)]))
        assert reached or not raised, run.errors
        if reached:
            self.failed_calls[failure["name"]] += 1
            self.outcomes["raised" if raised else "delivered"] += 1
        return bool(reached)

    def sweep(self, scenario, protocol):
        before, counts = {name: emulated_driver.calls(name) for name in FUNCTIONS}, support.Counts()
        self.run(scenario)
        if scenario in (*STAGED, "beside_host", "small_objects"):
            assert plain.allreduce(counts["copies", "bytes_from_host"])
        else:
            assert plain.allreduce(
                counts["sent", protocol, "messages"] + sum(counts["collectives", way] for way in WAYS.get(protocol, ()))
            )
        way = "in_pickle" if scenario == "small_objects" else "received"
        assert "objects" not in scenario or plain.allreduce(counts["objects", way])
        made = {name: emulated_driver.calls(name) - count for name, count in before.items()}
        interrupts = scenario.startswith("interrupted")
        may_last = not interrupts and scenario not in ("partitions", "beside_host")
        raised = self.outcomes["raised"]
        for victim, calls in enumerate(plain.allgather(made)):
            for name, count in calls.items():
                if name in REPETITIVE:
                    count = min(count, 40 if self.thorough else 1)
                for nth in range(1, count + 1):
                    for lasting in (False, True) if may_last and (self.thorough or nth == 1) else (False,):
                        self.run(scenario, victim, name=name, nth=nth, lasting=lasting)
            if interrupts:  # a storm, with Ctrl-C in every call
                self.run(scenario, victim, name="*", nth=1, lasting=True)
            # A fault on the GPU makes every later call fail.
            for nth in range(
                1, sum(calls.values()) if may_last and scenario != "bcast" else 0, 3 if self.thorough else 37
            ):
                if not self.run(scenario, victim, name="*", nth=nth, lasting=True):
                    break
        assert self.outcomes["raised"] > raised or not interrupts, "no call was interrupted"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="SCENARIO:PROTOCOL")
    parser.add_argument("--long", action="store_true")
    options = parser.parse_args()
    sweep = Sweep(options.long)
    for scenario, protocol in (case.split(":") for case in options.cases):
        with forcing(protocol, chunk_size=None if scenario in COLLECTIVES else CHUNK):
            sweep.sweep(scenario, protocol)
    faulthandler.cancel_dump_traceback_later()
    if comm.rank == 0:
        print(json.dumps({"failed_calls": sweep.failed_calls, "outcomes": sweep.outcomes}))


main()
