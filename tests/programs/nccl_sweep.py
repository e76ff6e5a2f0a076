"""Each call of NCCL, and each driver call beside it, fails in turn on rank 1. All raise or get the right data."""

import collections
import json

import cupy
import emulated_driver
import numpy as np
import support

import gpumpi
from gpumpi import MPI
from gpumpi._collectives.algorithms.nccl import cliques
from gpumpi._collectives.limits import limits
from gpumpi._streams import lifetime

comm, outcomes = MPI.COMM_WORLD, collections.Counter()
lifetime.QUIET_PAUSES, lifetime.LONGEST_PAUSE = 10, 0.003
values = np.arange(128).reshape(2, 64)


def blocking(source, total, exchanged):
    """After a failure the ranks compare notes, since one of them may have finished the call."""
    for call, target in ((comm.Allreduce, total), (comm.Alltoall, exchanged)):
        try:
            failed = call(source, target)
        except gpumpi.DeviceError:
            failed = True
        if comm.allreduce(bool(failed)):
            return False
    return True


def queued(source, total, exchanged):
    queue, word, failed = gpumpi.on_stream(comm, nccl=True), support.blank(2), False
    try:
        requests = [queue.Irecv(word[:1], 1 - comm.rank), queue.Isend(word[1:], 1 - comm.rank)]
        queue.Allreduce(source, total)
        MPI.Request.Waitall(requests)
        exchanged[...] = source
        queue.Alltoall(MPI.IN_PLACE, exchanged)
    except (gpumpi.DeviceError, gpumpi.QueueError):
        failed = True
    try:
        queue.Free()
    except gpumpi.QueueError:
        failed = True
    return not comm.allreduce(failed)


def attempt(scenario, name, nth, is_cold):
    """Returns whether the failure was reached."""
    for clique in list(cliques.by_group.values()) if is_cold else ():
        cliques.drop(clique, "the run has ended", False)
    cliques.refused.clear()
    # Until both have heard of an earlier failure, they take another way.
    while not is_cold and not all(comm.allgather(counts_after_a_call())):
        pass
    arrays = support.device(values + comm.rank), *(support.blank((2, 64), dtype=int) for _ in range(2))
    before = emulated_driver.injected()
    with emulated_driver.failing(name if comm.rank else "none", nth=nth, lasting=False):
        delivered = scenario(*arrays)
    if delivered:
        support.assert_holds(arrays[1], 2 * values + 1)
        support.assert_holds(arrays[2], np.array([values[comm.rank], values[comm.rank] + 1]))
    if reached := comm.allreduce(emulated_driver.injected() - before):
        outcomes[f"{'cold' if is_cold else 'warm'}, {'delivered' if delivered else 'raised'}"] += 1
    assert reached or delivered
    return reached


def counts_after_a_call():
    counts = support.Counts()
    comm.Bcast(support.blank(8))
    return counts["collectives", "nccl"]


limits.staged = 0
with cupy.cuda.Stream(non_blocking=True):
    gpumpi.on_stream(comm, nccl=True).Free()
    for name in ("ncclCommInitRank", "ncclBroadcast", "ncclReduceScatter", "ncclGroupEnd"):
        assert attempt(blocking, name, 1, True) and attempt(queued, name, 2 - (name == "ncclCommInitRank"), True)
    for name in ("cuStreamCreateWithPriority", "cuMemGetInfo", "cuMemAlloc", "cuStreamSynchronize"):
        assert attempt(blocking, name, 1, True)
    for scenario, names in {
        blocking: ["cuStreamQuery", "cuEventRecord"],
        queued: ["cuLaunchKernel", "cuLaunchKernelEx"],
    }.items():
        for name in ["ncclAllReduce", "ncclGroupStart", "ncclRecv", "ncclGroupEnd", *names]:
            for nth in range(1, 4):
                if not attempt(scenario, name, nth, False):
                    break
if comm.rank:
    print(json.dumps(outcomes))
