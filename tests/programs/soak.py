"""Sends validated messages by every usable protocol, and checks that memory use stays flat after the warm-up.

    mpiexec -n 2 python -m mpi4py tests/programs/soak.py [--messages N]

Ranks work in pairs. Each window has new bytes, and all of its target array is compared, gaps included.
After every fourth window come two collectives, an object, and the replay of a graph.
Beside those four windows, another thread passes device pointers to the library's C functions.
Then come random programs, which draw from every call, keyword and kind of array.
"""

import argparse
import gc
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
import numpy as np

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import settings

# Last on the path, so that the checkout's unbuilt gpumpi hides no installed one.
sys.path.append(str(Path(__file__).resolve().parents[2]))
from gpumpi._buffers.cache import buffer_cache
from gpumpi._library.awareness import cuda_support
from gpumpi._runtime import forcing
from tests.mpi import from_c
from tests.mpi.random_runner import compare

KIB, MIB = 1 << 10, 1 << 20
BLANK = 0xEE
BLOCKING = 2
LAYOUTS = 4
WARM_UP = 0.3
# Pools grow by whole slabs whenever timing puts more in flight than ever before.
GROWTH_ALLOWED = {
    "pinned pools": 16 * MIB,
    "device pools": 16 * MIB,
    "host": 12 * MIB,
    "device": 16 * MIB,
    "objects": 1500,
}
comm = MPI.COMM_WORLD
peer = comm.rank ^ 1
COPIES = [gpumpi.empty_pinned(640 * KIB, np.uint8), None]


def random_slices(dice, count):
    """Mostly just above the eager limit, which is where a message exercises the most code for its bytes."""
    sizes = np.where(
        dice.random(count) < 0.15, dice.integers(1, 4 * KIB, count), dice.integers(4 * KIB, 12 * KIB, count)
    )
    sizes[dice.integers(count)] = dice.integers(256 * KIB, 640 * KIB)
    end = 0
    for size in sizes.tolist():
        start, step = end + int(dice.integers(32)), 2 if size < 8 * KIB and dice.random() < 0.2 else 1
        end = start + size * step
        yield slice(start, end, step)


class Window:
    def __init__(self, seed, count):
        dice = np.random.default_rng(seed)
        slices = list(random_slices(dice, count))
        covered = np.zeros(slices[-1].stop, bool)
        for part in slices:
            covered[part] = True
        self.covered = cupy.asarray(covered)
        self.mine, self.theirs = (
            cupy.asarray(np.random.default_rng([seed, rank]).integers(256, size=covered.size, dtype=np.uint8))
            for rank in (comm.rank, peer)
        )
        self.source, self.target = cupy.empty_like(self.mine), cupy.empty_like(self.mine)
        self.sends, self.receives = (
            [*enumerate(array[part] for part in slices)] for array in (self.source, self.target)
        )
        order = dice.permutation(count - BLOCKING) if seed % 2 else range(count - BLOCKING)
        self.receives[:-BLOCKING] = [self.receives[index] for index in order]

    def exchange(self, number):
        shift = np.uint8(number % 251)
        cupy.add(self.mine, shift, out=self.source)
        self.target.fill(BLANK)
        requests = [comm.Irecv(view, peer, tag) for tag, view in self.receives[:-BLOCKING]]
        requests += [comm.Isend(view, peer, tag) for tag, view in self.sends[:-BLOCKING]]
        for call, views in [(comm.Send, self.sends), (comm.Recv, self.receives)][:: 1 if comm.rank < peer else -1]:
            for (tag, view), copy in zip(views[-BLOCKING:], COPIES, strict=True):
                call(view, peer, tag, host_copy=copy)
                assert copy is None or (copy[: view.size] == view.get()).all(), f"window {number}: wrong host copy"
        MPI.Request.Waitall(requests)
        expected = cupy.where(self.covered, self.theirs + shift, np.uint8(BLANK))
        if (self.target != expected).any():
            wrong = np.flatnonzero((self.target != expected).get())
            raise AssertionError(f"window {number}: {wrong.size} wrong bytes, from {wrong[0]} to {wrong[-1]}")


class Interludes:
    """What shares the engine and the GPU with the windows."""

    def __init__(self):
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.queue = gpumpi.on_stream(comm, stream=self.stream)
        self.ramp = np.arange(40_000, dtype=np.int32)
        self.mine, self.theirs, self.total = (cupy.asarray(self.ramp) for _ in range(3))
        cupy.cuda.Device().synchronize()
        self.stream.begin_capture()
        self.queue.Sendrecv(self.mine[::2], peer, 0, self.theirs[::2], peer, 0)
        self.queue.Allreduce(self.mine, self.total)
        self.graph = self.stream.end_capture()

    def run(self, number):
        def values(rank):
            return self.ramp + np.int32(number % 100_003 + rank)

        def check(name, got, expected):
            assert (got == expected).all(), f"window {number}: wrong {name}"

        total = sum(map(values, range(comm.size)))
        self.mine.set(values(comm.rank))
        for length in (16, self.ramp.size):
            comm.Allreduce(self.mine[:length], self.theirs[:length])
            check("Allreduce", self.theirs.get()[:length], total[:length])
        (received,) = comm.sendrecv([self.mine[1:]], peer, source=peer)
        check("object", received.get(), values(peer)[1:])
        self.graph.launch(self.stream)
        self.queue.synchronize()
        check("replayed message", self.theirs.get()[::2], values(peer)[::2])
        check("replayed Allreduce", self.total.get(), total)


class CompiledCaller:
    def __init__(self):
        self.comm, self.c, self.device = comm.Dup(), from_c.Caller(), cupy.cuda.Device()
        self.ramp = np.arange(70_000).astype(np.uint8) >> 4
        self.mine, self.theirs = cupy.asarray(self.ramp), cupy.asarray(self.ramp)

    def run(self, number):
        self.device.use()
        shift, c = np.uint8(number % 7), self.c
        self.mine.set(self.ramp + shift + np.uint8(comm.rank % 2))
        for length in (8, 5000, self.ramp.size):
            mine, theirs, expected = self.mine[:length], self.theirs[:length], self.ramp[:length] + shift
            requests = [c.request("Irecv", *from_c.row(theirs), peer, 0, self.comm)]
            c.Send(*from_c.row(mine), peer, 0, self.comm)
            c.finish("Waitall", requests)
            assert (theirs.get() == expected + np.uint8(peer % 2)).all(), f"window {number}: wrong message in C"
            c.Allreduce(mine, *from_c.row(theirs), MPI.MAX, self.comm)
            assert (theirs.get() == expected + 1).all(), f"window {number}: wrong Allreduce in C"


def memory_in_use():
    """The host's and the device's figures leave out what the pools of all ranks account for."""
    # These caches have a fixed size, but new arrays take hours to fill them.
    for table in (buffer_cache.table, buffer_cache.cupy.members):
        table.places[:] = [None] * len(table.places)
    sys._clear_type_cache()  # which keeps up to 4,096 names of attributes
    [MPI.Request() for _ in range(8192)]  # so many dead ones are kept for later
    gc.collect()
    reserved = {name: pool["reserved"] for name, pool in gpumpi.stats()["pools"].items()}
    pinned, on_device = (
        reserved["pinned"] + reserved["shared"],
        sum(reserved[name] for name in ("outbox", "scratch", "chunks")),
    )
    all_pinned, all_on_device = comm.allreduce(pinned), comm.allreduce(on_device)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    free, total = cupy.cuda.runtime.memGetInfo()
    comm.Barrier()
    return {
        "pinned pools": pinned,
        "device pools": on_device,
        "host": resident - all_pinned,
        "device": total - free - all_on_device,
        "objects": sys.getallocatedblocks(),
    }


def usable_protocols():
    one_node = comm.Split_type(MPI.COMM_TYPE_SHARED).size == comm.size
    aware = comm.allreduce(cuda_support().aware, MPI.LAND)
    possible = {"eager": True, "staged": True, "shared": one_node, "p2p": one_node, "aware": aware}
    return [name for name, usable in possible.items() if usable and name in settings.protocols]


def growth_since(before):
    return {name: comm.allreduce(used - before[name], MPI.MAX) for name, used in memory_in_use().items()}


def run_random_programs(protocols, rounds, warm_up):
    """Returns the growth of what is gpumpi's. The driver and the array libraries keep memory for such arrays too."""
    for turn in range(rounds):
        if turn == warm_up:
            before = memory_in_use()
        seed = turn % warm_up  # the warm-up sees every program
        with forcing(protocols[seed % len(protocols)]):
            compare(seed)
    return {name: grown for name, grown in growth_since(before).items() if name not in ("host", "device")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, default=1_000_000, help="in all, over all ranks")
    parser.add_argument("--window", type=int, default=256, help="messages that a rank sends at a time")
    parser.add_argument("--programs", type=int, default=60, help="the most random programs")
    options = parser.parse_args()
    if comm.size % 2:
        parser.error("it needs an even number of ranks")
    cupy.cuda.Device(comm.rank % cupy.cuda.runtime.getDeviceCount()).use()
    protocols, windows = usable_protocols(), [Window(seed, options.window) for seed in range(LAYOUTS)]
    rounds = max(2, -(-options.messages // (comm.size * len(protocols) * LAYOUTS * options.window)))
    interludes, compiled, thread = Interludes(), CompiledCaller(), ThreadPoolExecutor(1)
    seconds, number = dict.fromkeys(protocols, 0.0), 0
    warm_up = max(1, int(rounds * WARM_UP))
    for turn in range(rounds):
        if turn == warm_up:
            before = memory_in_use()
        for protocol in protocols:
            start = time.monotonic()
            with forcing(protocol):
                beside = thread.submit(compiled.run, number)
                for window in windows:
                    window.exchange(number := number + 1)
                beside.result()
                interludes.run(number)
            seconds[protocol] += time.monotonic() - start

    growth = growth_since(before)
    interludes.queue.Free()
    stats = gpumpi.stats()
    sent = {name: comm.allreduce(stats["sent"][name]["messages"]) for name in protocols}
    if comm.rank == 0:
        for name in protocols:
            print(f"{name:8}{sent[name]:10} messages in {seconds[name]:.1f} s")
        print(f"{'total':8}{sum(sent.values()):10} messages validated")
        print(f"{number // LAYOUTS} rounds of collectives, objects, replays and C callers validated")
        print(f"p2p on rank 0: {stats['p2p']}; fallbacks: {stats['fallbacks']}")
        print(f"largest growth on any rank after the warm-up: {growth}", flush=True)
    comm.Barrier()
    assert sum(sent.values()) >= options.messages
    assert min(sent.values()) > options.messages / len(protocols) / 2, "a protocol did not carry its share"
    assert all(growth[name] <= allowed for name, allowed in GROWTH_ALLOWED.items()), growth
    if not (programs := min(rounds, options.programs)):
        return
    growth = run_random_programs(protocols, programs, max(1, int(programs * WARM_UP)))
    if comm.rank == 0:
        print(f"{programs} random programs agreed with mpi4py; largest growth: {growth}", flush=True)
    assert all(grown <= GROWTH_ALLOWED[name] for name, grown in growth.items()), growth


main()
