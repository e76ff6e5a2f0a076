"""All that the tools take from gpumpi's private modules."""

# ruff: noqa: F401
from gpumpi._base.settings import ALWAYS_EAGER, KIB, MIB, PARSERS, PROTOCOL_NAMES, Settings, parse_size, settings
from gpumpi._boundary.python.queues import StreamQueue
from gpumpi._collectives.algorithms.exports import exporter
from gpumpi._collectives.algorithms.nccl import cliques
from gpumpi._collectives.limits import limits
from gpumpi._core.job import job
from gpumpi._device import cuda, nccl
from gpumpi._device.gpu import gpus
from gpumpi._library.awareness import cuda_support
from gpumpi._library.originals import unpatched, unpatched_class
from gpumpi._memory.pools import pools
from gpumpi._p2p.peers import peers
from gpumpi._p2p.protocols.registry import PROTOCOLS
from gpumpi._p2p.selection import hardware_of, selector
from gpumpi._runtime import forcing
from gpumpi._selector import profile
from gpumpi._selector.profile import ANY_SIZE, BUILT_IN, Profile, format_size, format_threshold
from gpumpi._selector.table import value_at
from gpumpi._streams.lifetime import Queue
