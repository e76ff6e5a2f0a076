"""Collectives on PyTorch's tensors, from the allocator that PYTORCH_ALLOC_CONF chooses."""

from argparse import ArgumentParser
from functools import partial
from importlib import import_module

from common import MPI, WORLD, Table, begin, byte_counts, check, counting, end, median_us

parser = ArgumentParser(description=__doc__)
parser.add_argument("--sizes", type=byte_counts, default="16K,64M", help="of a call's larger array")
options, memory = begin(parser, iterations=50, only_a_pair=False)
torch = import_module("torch")
device = torch.device("cuda", memory.cupy.cuda.Device().id)

table = Table("Call and bytes", "way", "time (us)")
for size in options.sizes:
    block = max(size // (4 * WORLD.size), 1)
    source = torch.ones(4 * block * WORLD.size, dtype=torch.uint8, device=device).view(torch.float32)
    target = torch.empty_like(source)
    calls = {
        "Allreduce": (source, target, MPI.MAX),
        "Reduce_scatter_block": (source, target[:block], MPI.MAX),
        "Allgather": (source[:block], target),
        "Alltoall": (source, target),
        "Bcast": (target if WORLD.rank else source,),
    }
    for name, arguments in calls.items():
        target.zero_()
        with counting() as counts:
            microseconds = median_us(partial(getattr(WORLD, name), *arguments), options.iterations)
        check(arguments[:2][-1].view(torch.uint8), 1)
        table.add(f"{name} {source.nbytes}", counts["collectives"].most_common(1)[0][0], microseconds)
end()
