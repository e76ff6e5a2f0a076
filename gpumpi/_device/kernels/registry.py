"""Every kernel that gpumpi has. A new one is a line here, and `Gpu.kernels` then holds it."""

from collections.abc import Mapping, Sequence

from gpumpi._device import cuda
from gpumpi._device.kernels.compiler import image_of

SOURCES = {"copy.cu": ("move_few", "move_many", "stand_by"), "reduce.cu": ("reduce_rows",)}


# Compiling these takes seconds, which only a program that makes a queue has to pay.
QUEUE_SOURCES = {"link.cu": ("advance_links", "reduce_links")}


def load_kernels(context: cuda.Context, architecture: int, sources: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Loading waits for the whole device, so it happens only at a GPU's first use and at its first queue."""
    kernels: dict[str, int] = {}
    for source, names in sources.items():
        image = image_of(source, architecture, cuda.call("cuDriverGetVersion"))
        kernels.update(zip(names, context.load(image, *names), strict=True))
    return kernels
