"""Seeded random programs give on a queue what they give on the communicator. Each rank captures some of the steps."""

import random
import threading

import cupy
import pytest

import gpumpi
from gpumpi import MPI
from tests.mpi import support
from tests.mpi.floats import FLOATS, Float8Array, bits, device
from tests.mpi.random_arrays import TestedArray
from tests.mpi.random_programs import DEVICE_DRESSES, GPU_DRESSES, LAYOUTS, Memory
from tests.mpi.streams.ring import RANK, SIZE, captured, ring_bytes

STEPS, SEEDS, LONG_SEEDS = 14, 4, 200
# The blocks that a rank sends and receives.
COLLECTIVES = {
    **dict.fromkeys(["Reduce", "Allreduce"], (1, 1)),
    **dict.fromkeys(["Gather", "Gatherv", "Allgather", "Allgatherv"], (1, SIZE)),
    **dict.fromkeys(["Scatter", "Scatterv", "Reduce_scatter", "Reduce_scatter_block"], (SIZE, 1)),
    **dict.fromkeys(["Alltoall", "Alltoallv", "Alltoallw"], (SIZE, SIZE)),
    **dict.fromkeys(["Neighbor_allgather", "Neighbor_allgatherv"], (1, 2)),
    **dict.fromkeys(["Neighbor_alltoall", "Neighbor_alltoallv", "Neighbor_alltoallw"], (2, 2)),
}
STARTS = [("Isend", "Irecv"), ("Send_init", "Recv_init")]
CALLS = [*COLLECTIVES, "Bcast", "Barrier", "Sendrecv", "Sendrecv", "Send", "Send", "floats", "floats", *STARTS * 4]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(LONG_SEEDS if metafunc.config.getoption("--long") else SEEDS))


class Program:
    """`shared` draws the same on every rank, and `own` does not."""

    operations = (MPI.BXOR, MPI.BOR, MPI.BAND)

    def __init__(self, comm, seed, long_size):
        self.comm, self.shared, self.own = comm, random.Random(seed), random.Random(f"{seed} {RANK}")
        self.long_size, self.arrays, self.persistent, self.floats = long_size, [], [], []
        self.steps = [self.step(self.shared.choice(CALLS)) for _ in range(STEPS)]

    def size(self):
        limit = self.long_size if self.shared.random() < 0.06 else self.shared.choice([2, 400, 7000, 30_000])
        return self.shared.randrange(limit)

    def array(self, size, layouts=LAYOUTS):
        own = self.own
        dresses = ["plain"] * 4 + [*DEVICE_DRESSES, *([] if support.EMULATED else GPU_DRESSES)]
        kind = own.choice(support.DEVICE_KINDS if size < 100_000 else ["device"])
        memory = Memory(
            size, kind, own.choice(layouts), own.randrange(20), own.getrandbits(30), own.choice(dresses), False, None
        )
        self.arrays.append(TestedArray(memory))
        return self.arrays[-1].spec

    def step(self, call):
        """Its function, and whether its arrays are on the current stream without being told."""
        first = len(self.arrays)
        function = self.requests(*call) if call in STARTS else self.blocking(call)
        if call == "floats":
            return function, not isinstance(self.floats[-1], Float8Array)
        return function, all(array.memory.dress == "plain" for array in self.arrays[first:])

    def blocking(self, call):
        comm, size, root, tag = self.comm, self.size(), self.shared.randrange(SIZE), self.shared.randrange(3)
        dest, source = (RANK + root) % SIZE, (RANK - root) % SIZE
        if call == "Barrier":
            return lambda **_: comm.Barrier()
        if call == "floats":
            self.floats.append(device(bits((SIZE, size // 16 + 1), self.shared.choice(FLOATS), size)[RANK]))
            call, arguments = "Allreduce", (MPI.IN_PLACE, self.floats[-1], gpumpi.AVG)
        elif call == "Bcast":
            arguments = self.array(size), root
        elif call == "Sendrecv":
            arguments = self.array(size), dest, tag, self.array(size + self.own.choice([0, 0, 999])), source
        elif call == "Send":
            if SIZE == 1 or RANK not in (root, (root + 1) % SIZE):
                return lambda **_: None
            call, arguments = ("Send", "Recv")[root != RANK], (self.array(size), (root + (root == RANK)) % SIZE, tag)
        else:
            layouts = [layout for layout in LAYOUTS if layout != "datatype"]
            sent, received = ([self.array(size * n, layouts), MPI.UNSIGNED_CHAR] for n in COLLECTIVES[call])
            arguments, blocks = (sent, received), COLLECTIVES[call][0]
            for spec in arguments if call.endswith("w") else ():
                spec[1:] = [size] * blocks, [size * at for at in range(blocks)], [MPI.BYTE] * blocks
            arguments += ([size] * SIZE,) * (call == "Reduce_scatter")
            arguments += (self.shared.choice(self.operations),) * ("educe" in call)
            arguments += (root,) * (call.removesuffix("v") in ("Reduce", "Gather", "Scatter"))
        return lambda **keywords: getattr(comm, call)(*arguments, **keywords)

    def requests(self, send, receive):
        """Messages between any ranks, with another step between their start and their wait."""
        posts = []
        for _ in range(self.shared.randrange(1, 5 * SIZE)):
            source, dest, tag, size = *self.shared.choices(range(SIZE), k=2), self.shared.randrange(3), self.size()
            posts += [(send, self.array(size), dest, tag)] if source == RANK else []
            posts += [(receive, self.array(size), source, tag)] if dest == RANK else []
        posts.sort(key=lambda post: post[0] == receive and -post[3])
        between = self.blocking(self.shared.choice(["Barrier", "Allreduce", "Bcast"]))
        waits_between = self.shared.random() < 0.5

        def function(**keywords):
            requests = [getattr(self.comm, call)(*arguments, **keywords) for call, *arguments in posts]
            if send == "Send_init":
                self.persistent += requests
                MPI.Prequest.Startall(requests)
            if waits_between:
                between(**keywords)
            MPI.Request.Waitall(requests)

        return function

    def run(self, captures):
        stream = cupy.cuda.get_current_stream()
        cupy.cuda.Device().synchronize()
        for function, is_plain in self.steps:
            if not is_plain:
                function(stream=stream)
            elif captures and self.own.random() < 0.5:
                captured(function).launch()
            else:
                function()
        stream.synchronize()
        for each in self.persistent:
            each.Free()
        checksums = [array.checksum() for array in self.arrays]
        for array in self.arrays:
            array.close()
        return checksums, [support.fetch(array).tobytes() for array in self.floats]


@pytest.mark.filterwarnings("ignore::gpumpi.LayoutWarning")
def test_random_program(queue, circle, seed):
    long_size, counts = min(2 * ring_bytes(queue), 8 << 20), support.Counts()
    sequencer = queue._queue.sequencer
    sequencer.direct_reads.smallest = 16 << seed % 4 * 4
    # Lanes are parked at once, and handed on to a second launch, as those of long waits are.
    sequencer.timeout, sequencer.handed_on_from = [(4096, 16 << 20), (1, 16 << 20), (1, 0), (9, 3000)][
        (seed + RANK) % 4
    ]
    queued = Program(queue, seed, long_size).run(True)
    assert counts["queues", "launches"] > STEPS // 3 and not counts.total("sent")
    assert queued == Program(circle, seed, long_size).run(False)


@pytest.mark.filterwarnings("ignore::gpumpi.LayoutWarning")
def test_random_program_that_a_thread_of_one_rank_aborts(circle, seed):
    if seed % 4:
        pytest.skip("making a queue takes long")
    queue, dice = gpumpi.on_stream(circle), random.Random(seed)
    program = Program(queue, seed, 100_000)
    timer = threading.Timer(dice.random() / 50, queue.abort if dice.randrange(SIZE) == RANK else int)
    # Only the abort ends this step.
    word = support.blank(1)
    program.steps.append((lambda **keywords: queue.Recv(word, RANK, 9, **keywords), False))
    with support.side_stream("queue"), pytest.raises(gpumpi.QueueError, match="aborted"):
        timer.start()
        program.run(False)
        queue.synchronize()
    timer.join()
    queue.Free()
    support.until(lambda: support.side_stream("queue").done)


def test_the_programs_draw_every_call():
    drawn = {"Recv", *(name for call in CALLS for name in ([call] if isinstance(call, str) else call))}
    own = {name for name, value in vars(gpumpi.StreamQueue).items() if getattr(value, "__name__", "") == name}
    assert {name for name in own if name[0].isupper()} - drawn == {"Free", "Get_rank", "Get_size"}
