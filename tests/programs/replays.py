"""Replays one captured step many times, with ranks that are now and then late. The GPU checks every element."""

import argparse
import random
import resource
import time

import cupy

import gpumpi
from gpumpi import MPI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replays", type=int, default=1_000_000)
parser.add_argument("--length", type=int, default=3000, help="elements in a message")
options = parser.parse_args()

SOURCE = r"""
extern "C" __global__ void check_and_refill(
        long long *field, long long *sums, long long *block, long long *blocks, long long *copy, long long *state,
        int length, int rank, int size, int is_direct) {
    long long turn = state[0], left = (rank + size - 1) % size;
    bool wrong = turn && threadIdx.x < 2 && sums[threadIdx.x] != size * turn + size * (size - 1) / 2;
    for (int i = threadIdx.x; i < length; i += blockDim.x) {
        wrong |= turn && field[2 * i + 1] != (turn * size + left) * length + i;
        wrong |= turn && copy[i] != field[2 * i + 1];
        wrong |= turn && is_direct && blocks[left * length + i] != field[2 * i + 1];
        block[i] = field[2 * i] = ((turn + 1) * size + rank) * length + i;
    }
    wrong = __syncthreads_or(wrong);
    if (threadIdx.x == 0) state[0] = turn + 1, state[1] += wrong, sums[0] = sums[1] = turn + 1 + rank;
}
"""
comm, check = MPI.COMM_WORLD, cupy.RawKernel(SOURCE, "check_and_refill")
queue, dice = gpumpi.on_stream(comm), random.Random(comm.rank)
direct_reads = queue._queue.sequencer.direct_reads
direct_reads.smallest = 16  # so that a short step has those too
is_direct = comm.allreduce(bool(direct_reads.readers), MPI.LAND)
right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def step():
    numbers = map(cupy.int32, (options.length, comm.rank, comm.size, is_direct))
    check((1,), (512,), (field, sums, block, blocks, copy, state, *numbers))
    requests = [queue.Irecv(field[:, 1], left), queue.Isend(field[:, 0], right)]
    queue.Allreduce(MPI.IN_PLACE, sums[:1])
    MPI.Request.Waitall(requests)
    # With no request pending, these go as packets, as far as their length allows.
    queue.Sendrecv(field[:, 0], right, recvbuf=copy, source=left)
    queue.Allreduce(MPI.IN_PLACE, sums[1:])
    if is_direct:
        queue.Allgather(block, blocks)


def replay(count):
    for _ in range(count):
        if dice.random() < 1e-4:
            stream.synchronize()
            time.sleep(dice.random() * 0.005)
        graph.launch()
    queue.synchronize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


with cupy.cuda.Stream(non_blocking=True) as stream:
    field, sums, state = cupy.zeros((options.length, 2), "i8"), cupy.zeros(2, "i8"), cupy.zeros(2, "i8")
    block, blocks = cupy.zeros(options.length, "i8"), cupy.zeros((comm.size, options.length), "i8")
    copy = cupy.zeros_like(block)
    step()
    stream.begin_capture()
    step()
    graph, start = stream.end_capture(), time.monotonic()
    before = replay(options.replays // 10)
    grown = replay(options.replays - options.replays // 10) - before
    step()
    turns, wrong = state.tolist()
queue.Free()
assert (turns, wrong) == (options.replays + 2, 0) and grown < 2048, (turns, wrong, grown)
if comm.rank == 0:
    seconds = time.monotonic() - start
    print(f"{options.replays} replays by {queue.route(right)} in {seconds:.0f} s: none wrong, {grown} KiB more")
    print(f"{gpumpi.stats()['queues']['packets'] // 3} sends of each went as packets")
