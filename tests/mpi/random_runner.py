"""Runs a random program on gpumpi and on plain mpi4py with NumPy, and compares what the two found."""

import contextlib
import zlib

import numpy as np
import pytest

import gpumpi
from gpumpi._collectives.limits import limits
from gpumpi._core.job import job
from tests.mpi import from_c
from tests.mpi import plain as plain_mpi
from tests.mpi.collectives.ways import on_nodes
from tests.mpi.floats import average, bits, place, total
from tests.mpi.random_arrays import ReferenceArray, SynchronizedArray, TestedArray
from tests.mpi.random_objects import contents_of, random_object
from tests.mpi.random_programs import random_program
from tests.mpi.random_staging import StagingSteps
from tests.mpi.support import HOST_KINDS, fetch, until

STEPS = 80
RING_TAG = 500


def envelope_of(status):
    """Not whether it was cancelled: MPICH over libfabric leaves that at random in the status of a probe."""
    return status.source, status.tag, status.Get_count(plain_mpi.BYTE)


class Runner(StagingSteps):
    """Runs one rank's steps, and keeps what each receive and probe found."""

    def __init__(self, MPI, new_array, reverse):
        self.MPI, self.new_array = MPI, new_array
        # The library may lack the newer forms of a call, so the reference makes the plainest that does the same.
        self.is_reference, self.own = MPI is plain_mpi, plain_mpi.like if MPI is plain_mpi else lambda each: each
        self.comm = self.own(MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank * reverse))
        rank, size = self.comm.rank, self.comm.size
        self.signals = self.own(from_c.make(MPI.Intracomm, "Comm_dup", self.comm) if rank % 2 else self.comm.Dup())
        self.ring = self.own(self.comm.Create_dist_graph_adjacent([(rank - 1) % size], [(rank + 1) % size]))
        with pytest.MonkeyPatch.context() as patch:
            self.spread = self.own(on_nodes(self.comm, patch))
        self.pending, self.found = {}, {}

    def caller(self, comm, *arrays):
        """The communicator as C has it, if the arrays are C's."""
        if self.is_reference or not all(array is not None and array.memory.dress == "c" for array in arrays):
            return comm
        self.latest_caller = from_c.Comm(comm, "PMPI_" if arrays[0].memory.seed % 2 else "MPI_")
        return self.latest_caller

    def run(self, steps):
        for step in steps:
            if step.rank == self.comm.rank:
                getattr(self, step.action)(**step.arguments)
        assert not self.pending
        self.comm.Barrier()
        self.comm.Free()
        self.signals.Free()
        self.ring.Free()
        self.spread.Free()
        return self.found

    def follow(self, key, call, request, array, status=None):
        if call.endswith("_init"):
            request.Start()
        if request is None:
            self.conclude(key, array, status)
        else:
            self.pending[key] = request, array

    def conclude(self, key, array, status):
        if array is None:
            return
        if key[0] == "send":
            self.found[key] = status is None or array.copied(array.memory.size)
            array.fill(0)
        elif status.Is_cancelled():
            self.found[key] = "cancelled", array.is_untouched()
        else:
            count = status.Get_count(self.MPI.BYTE)
            self.found[key] = envelope_of(status), array.checksum() if count else None, array.copied(count)
        array.close()

    def send(self, call, message):
        array = None if message.memory is None else self.new_array(message.memory)
        content = random_object(message.number, self.is_reference) if array is None else array.spec
        request = getattr(self.caller(self.comm, array), call)(
            content, message.dest, message.tag, **array.keywords() if array else {}
        )
        self.follow(("send", message.number), call, request, array, self.MPI.Status())

    def receive(self, call, memory, number, source, tag):
        array, status, probed, request = self.new_array(memory), self.MPI.Status(), self.MPI.Status(), None
        comm = self.caller(self.comm, array)
        if call in ("Irecv", "Recv_init"):
            request = getattr(comm, call)(array.spec, source, tag, **array.keywords())
        elif call == "Recv":
            comm.Recv(array.spec, source, tag, status, **array.keywords())
        else:
            if job.spans_nodes and memory.layout == "datatype" and (self.is_reference or memory.kind in HOST_KINDS):
                # MPICH over libfabric would crash in the receive after a matched probe for any source.
                comm.Probe(source, tag, probed)
                source = probed.source
            message = until(lambda: getattr(comm, call)(source, tag, probed), seconds=30)
            message = self.own(message) if isinstance(message, gpumpi.MPI.Message) else message
            self.found["probe", number] = envelope_of(probed)
            if call == "Mprobe":
                message.Recv(array.spec, status, **array.keywords())
            elif call == "Improbe":
                request = message.Irecv(array.spec, **array.keywords())
            else:
                comm.Recv(array.spec, probed.source, probed.tag, status, **array.keywords())
        self.follow(("receive", number), call, request, array, status)

    def receive_pickle(self, call, number, source, tag):
        status = self.MPI.Status()
        if call == "irecv":
            value = self.comm.irecv(None, source, tag).wait(status)
        elif call in ("mprobe", "improbe"):
            message = until(lambda: getattr(self.comm, call)(source, tag), seconds=30)
            value = message.recv(status) if call == "mprobe" else message.irecv().wait(status)
        else:
            until(lambda: call == "recv" or getattr(self.comm, call)(source, tag), seconds=30)
            value = self.comm.recv(None, source, tag, status)
        self.found["receive", number] = contents_of(value), status.source, status.tag
        if not value[1]:  # the length of a pickle depends on where its arrays lie
            self.found["length", number] = envelope_of(status)

    def receive_any(self, memory, count):
        for _ in range(count):
            array, status = self.new_array(memory), self.MPI.Status()
            self.caller(self.comm, array).Recv(array.spec, status=status, **array.keywords())
            earlier = sum(key[:2] == ("any", status.source) for key in self.found)
            self.conclude(("any", status.source, earlier), array, status)

    def probe(self, number, sized, source, tag):
        status = self.MPI.Status()
        self.comm.Probe(source, tag, status)
        self.found["probe", number] = envelope_of(status)[: 3 if sized else 2]

    def signal(self, dest):
        self.signals.send(None, dest)

    def await_signal(self, source):
        self.signals.recv(source=source)

    def cancel(self, call, number):
        getattr(self.pending["receive", number][0], call)()

    def shift(self, call, peers, tags, memories, number):
        if call == "sendrecv":
            sent = random_object(number + self.comm.rank, self.is_reference)
            self.found["shift", number] = contents_of(
                self.comm.sendrecv(sent, peers[0], tags[0], None, peers[1], tags[1])
            )
            return
        source, target, status = *map(self.new_array, memories), self.MPI.Status()
        arguments = [source.spec, peers[0], tags[0], target.spec, peers[1], tags[1]]
        if call.endswith("_replace"):
            arguments[0] = arguments.pop(3)
        comm = self.caller(self.comm, source, target)
        # Until a rank is engaged the call may be the library's own, and MPICH gives that no status.
        if call.startswith("I") and not self.is_reference and comm is self.comm and job.engaged:
            getattr(self.comm, call)(*arguments, **target.keywords()).Wait(status)
        else:
            getattr(comm, call.removeprefix("I").capitalize())(*arguments, status, **target.keywords())
        self.conclude(("send", number), source, None)
        self.conclude(("shift", number), target, status)

    def repeat(self, memories, number):
        source, target = map(self.new_array, memories)
        rank, size = self.comm.rank, self.comm.size
        requests = [
            self.caller(self.signals, target).Recv_init(target.spec, (rank - 1) % size, RING_TAG, **target.keywords()),
            self.caller(self.signals, source).Send_init(source.spec, (rank + 1) % size, RING_TAG, **source.keywords()),
        ]
        for turn in range(3):
            source.fill(memories[0].seed + turn)
            statuses = []
            self.MPI.Prequest.Startall(requests)
            self.MPI.Request.Waitall(requests, statuses)
            self.found["repeat", number, turn] = envelope_of(statuses[0]), memories[1].size and target.checksum()
            self.found["copies", number, turn] = [each.copied(memories[0].size) for each in (source, target)]
        for request, array in zip(requests, (target, source), strict=True):
            request.Free()
            array.close()

    def call_collective(self, comm, call, *arguments, **keywords):
        if self.is_reference:
            call = call.removesuffix("_init")
        if request := getattr(comm, call)(*arguments, **keywords):
            if call.endswith("_init"):
                request.Start()
            request.Wait()
            request.free()

    def broadcast(self, call, memory, root, number):
        array = self.new_array(memory)
        self.call_collective(self.caller(self.comm, array), call, array.spec, root, **array.keywords(with_copy=False))
        self.found["broadcast", number] = memory.size and array.checksum()
        array.close()

    def collective(self, name, call, memories, block, root, is_spread, number):
        def spec_of(array, has_counts):
            counts = [block] * (array.memory.size // block)
            if name.endswith("w"):
                return [array.spec, counts, list(range(0, array.memory.size, block)), [self.MPI.BYTE] * len(counts)]
            return [array.spec, counts] if name.endswith("v") and has_counts else array.spec

        source, target = map(self.new_array, memories)
        specs = spec_of(source, "gather" not in name.lower()), spec_of(target, name != "Scatterv")
        keywords = source.keywords(with_copy=False)
        if name.removesuffix("v") in ("Reduce", "Gather", "Scatter"):
            keywords["root"] = root
        if "educe" in name or "can" in name:
            keywords["op"] = self.MPI.BXOR
        if name == "Reduce_scatter":
            keywords["recvcounts"] = [block] * self.comm.size
        comm = self.ring if name.startswith("Neighbor") else self.spread if is_spread else self.comm
        self.call_collective(self.caller(comm, source, target), call, *specs, **keywords)
        to_root_alone = name.removesuffix("v") in ("Reduce", "Gather")
        if self.comm.rank == root if to_root_alone else name != "Exscan" or self.comm.rank:
            self.found["collective", number] = target.checksum()
        source.close()
        target.close()

    def floats(self, name, call, dtype, kind, step, block, root, averages, is_spread, number):
        """NumPy is the reference."""
        comm, scatters = self.spread if is_spread else self.comm, "scatter" in name
        inputs = bits((comm.size, block * (comm.size if scatters else 1)), dtype, number)
        if self.is_reference:
            rows = inputs[: {"Scan": comm.rank + 1, "Exscan": comm.rank or 1}.get(name, comm.size)]
            result = (average if averages else total)(rows)[comm.rank * block * scatters :][:block]
        else:
            source, target = place(kind, inputs[comm.rank].repeat(step)), place(kind, inputs[0, :block].repeat(step))
            keywords = {"Reduce": {"root": root}, "Reduce_scatter": {"recvcounts": [block] * comm.size}}.get(name, {})
            op = gpumpi.AVG if averages else self.MPI.SUM
            self.call_collective(comm, call, source[::step], target[::step], op=op, **keywords)
            result = fetch(target)[::step]
        if comm.rank == root if name == "Reduce" else name != "Exscan" or comm.rank:
            self.found["floats", number] = zlib.crc32(result.tobytes())

    def object_collective(self, call, root, number):
        comm, count = (self.ring, 1) if call.startswith("neighbor") else (self.comm, self.comm.size)
        objects = [random_object(f"{number} {comm.rank} {index}", self.is_reference) for index in range(count)]
        keywords = {"root": root} if call in ("bcast", "gather", "scatter", "reduce") else {}
        self.found["objects", number] = contents_of(getattr(comm, call)(objects, **keywords))

    def reduce_locally(self, memories, number):
        source, target = map(self.new_array, memories)
        self.MPI.BXOR.Reduce_local(source.spec, target.spec)
        self.found["local", number] = target.checksum()

    def completions(self, call, requests, in_c):
        """Yields (index, status) as this call finds each request complete."""
        # For the library's own requests, as those of pickles are, Get_status_any and its kin need MPI 4.1.
        if self.is_reference or (call.lower().startswith("get_status_") and self.MPI.Get_version() < (4, 1)):
            call = call.capitalize().replace("Get_status_", "Test").replace("Get_status", "Test")
        left, only_looks = len(requests), call.lower().startswith("get_status")
        while left:
            statuses = [self.MPI.Status() for _ in requests]
            if in_c and call.startswith(("Wait", "Test")) and call[4:]:
                result = from_c.complete(call, requests, statuses)
            elif call.endswith(("all", "some")):
                result = getattr(self.MPI.Request, call)(requests, statuses)
            else:
                result = getattr(self.MPI.Request, call)(
                    requests if call.endswith("any") else requests[left - 1], statuses[0]
                )
            result = result[0] if isinstance(result, tuple) else result
            if call.endswith("some"):
                indices = result
            elif call.endswith("any"):
                indices = [] if result == self.MPI.UNDEFINED else [result]
            else:  # what a lowercase wait returns is the objects
                done = result or call.startswith("wait")
                indices = [] if not done else range(left) if call.endswith("all") else [left - 1]
            for index in indices if only_looks else ():
                requests[index].Wait()
            left -= len(indices)
            yield from zip(indices, statuses, strict=False)

    def complete(self, call, keys, in_c):
        keys = [key for key in keys if key in self.pending]
        requests = [self.pending[key][0] for key in keys]
        # gpumpi's persistent requests can only be waited for from Python.
        in_c &= not self.is_reference and not any(isinstance(each, gpumpi.MPI.Prequest) for each in requests)
        for index, status in self.completions(call, requests, in_c):
            self.conclude(keys[index], self.pending.pop(keys[index])[1], status)
        for request in filter(None, requests):
            request.Free()


def compare(seed):
    steps = random_program(seed, plain_mpi.COMM_WORLD.size, STEPS)
    plain_mpi.Attach_buffer(np.empty(64 << 20, np.uint8))
    try:
        expected = Runner(plain_mpi, ReferenceArray, seed % 2).run(steps)
        with pytest.MonkeyPatch.context() as patch, contextlib.nullcontext() if seed % 3 else gpumpi.synchronized():
            patch.setattr(limits, "staged", 64)
            patch.setattr(limits, "chunk", 32 << 10)
            found = Runner(gpumpi.MPI, TestedArray if seed % 3 else SynchronizedArray, seed % 2).run(steps)
    finally:
        plain_mpi.Detach_buffer()
    assert found == expected, {key: (found.get(key), want) for key, want in expected.items() if found.get(key) != want}
