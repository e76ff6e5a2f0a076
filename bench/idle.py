"""The share of a core that a rank uses, over all its threads, while its program sleeps."""

import argparse
import time

import numpy as np
from common import MIB, WORLD, begin, check, end, print_row

import gpumpi
from gpumpi import MPI


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each sleep")
    args = parser.parse_args()
    if not 0 < args.seconds < 3600:
        parser.error("--seconds must be between 0 and 3600")
    memory, comm, peer = begin(parser), MPI.COMM_WORLD, 1 - WORLD.rank
    outgoing, incoming = memory.allocate(4 * MIB), memory.allocate(4 * MIB)
    outgoing.fill(7)

    def sleep(title: str) -> None:
        memory.synchronize()
        WORLD.Barrier()
        cpu, wall = time.process_time(), time.perf_counter()
        time.sleep(args.seconds)
        share = (time.process_time() - cpu) / (time.perf_counter() - wall)
        print_row(title, *WORLD.allgather(100 * share))

    print_row("# State", "rank 0 (%)", "rank 1 (%)")
    sleep("before any message")
    for size in (8, 16 << 10, 4 * MIB) * 10:
        MPI.Request.Waitall([comm.Irecv(incoming[:size], peer), comm.Isend(outgoing[:size], peer)])
    check(incoming, 7)
    sleep("after traffic")
    for title, landing in (("device", incoming), ("host", np.empty(4 * MIB, np.uint8))):
        landing.fill(0)
        pending = comm.Irecv(landing, peer)
        sleep(f"with a {title} receive pending")
        comm.Send(outgoing, peer)
        pending.Wait()
        check(landing, 7)
    queue = gpumpi.on_stream(comm)
    queue.Sendrecv(outgoing, peer, 0, incoming, peer)
    queue.synchronize()
    sleep(f"with an idle queue, by {queue.route(peer)}")
    end()


if __name__ == "__main__":
    main()
