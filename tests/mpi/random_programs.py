"""Random MPI programs that cannot deadlock, and whose matching does not depend on timing.

A program is one list of steps for all ranks, which could run in that order with every send
synchronous. Each rank has tags of its own, so `ANY_SOURCE` with a tag still has one possible match.
"""

import random
from dataclasses import dataclass, field, replace

from mpi4py.MPI import ANY_SOURCE, ANY_TAG

from gpumpi._collectives.persistent import library_forms
from tests.mpi.floats import FLOATS
from tests.mpi.random_staging import write_staging_step
from tests.mpi.support import CHUNK, DEVICE_KINDS, EMULATED, HOST_KINDS, SMALL, TOKEN

KIB = 1024
HAS_SOUND_FORMS = library_forms.exist and not library_forms.are_faulty
THRESHOLDS = [1, TOKEN, TOKEN, 256, SMALL, SMALL, CHUNK, 2 * CHUNK, 64 * KIB]
RARE_THRESHOLDS = [256 * KIB, 1024 * KIB, 1536 * KIB, 2048 * KIB]
KINDS = [*HOST_KINDS, *DEVICE_KINDS, "own_pinned", "host", "device", "device", "device"]
# What a view of a host or a device array may be passed as, with the class in gpumpi that reads it.
HOST_DRESSES = {"plain": "BufferProtocol", "system": "CuPy", "mapped": "Mapped"}
DEVICE_DRESSES = {"plain": "CuPy", "dlpack": "Interchange", "interface": "Interchange", "address": "BufferProtocol"}
GPU_DRESSES = {"torch": "Torch", "numba": "Interchange"}
LAYOUTS = ["contiguous"] * 5 + ["step", "reversed", "rows", "datatype", "segments", "ordered_c", "ordered_f"]
HOST_COPIES = [None] * 6 + ["host", "pinned", "own_pinned"]
NONBLOCKING_SENDS = ["Isend", "Isend", "Issend", "Ibsend", "Bsend", "Send_init", "Ssend_init", "Bsend_init"]
BLOCKING_SENDS = ["Send", "Ssend"]
READY_SENDS = ["Rsend", "Irsend", "Rsend_init"]
NONBLOCKING_RECEIVES = ["Irecv", "Recv_init"]
PROBES = ["Probe", "Iprobe", "Mprobe", "Improbe"]
RECEIVES = [*NONBLOCKING_RECEIVES, "Recv", "Recv", *PROBES]
PICKLE_RECEIVES = ["recv", "irecv", *map(str.lower, PROBES)]
SHIFTS = ["Sendrecv", "Sendrecv_replace", "Isendrecv", "Isendrecv_replace", "sendrecv"]
COMPLETIONS = [call + form for call in ("Wait", "Test") for form in ("", "all", "any", "some")]
COMPLETIONS += [f"Get_status{form}" for form in ("", "_all", "_any", "_some")]
COMPLETIONS += list(map(str.lower, COMPLETIONS))
# For each collective, the blocks that a rank sends and receives. None stands for one to or from each rank.
COLLECTIVES = {
    **dict.fromkeys(["Reduce", "Allreduce", "Scan", "Exscan"], (1, 1)),
    **dict.fromkeys(["Gather", "Gatherv", "Allgather", "Allgatherv"], (1, None)),
    **dict.fromkeys(["Scatter", "Scatterv", "Reduce_scatter", "Reduce_scatter_block"], (None, 1)),
    **dict.fromkeys(["Alltoall", "Alltoallv", "Alltoallw"], (None, None)),
    **{f"Neighbor_{name}": (1, 1) for name in ("allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw")},
}
OBJECT_COLLECTIVES = ["bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce", "scan", "exscan"]
OBJECT_COLLECTIVES += ["neighbor_allgather", "neighbor_alltoall"]
TAGS_PER_RANK = 4
UNUSED_TAG = 999


@dataclass(frozen=True)
class Memory:
    size: int
    kind: str
    layout: str
    offset: int
    seed: int
    dress: str  # "c" has the call made from C
    own_stream: bool  # it is filled on a side stream, which the call names
    host_copy: str | None  # the kind of array that gets the message too


@dataclass(frozen=True)
class Message:
    source: int
    dest: int
    tag: int
    memory: Memory | None  # None for a pickle
    number: int


@dataclass
class Step:
    rank: int
    action: str
    arguments: dict = field(default_factory=dict)


def in_python(memory):
    """For a persistent collective that gpumpi makes up, for which all ranks need device arrays on some libraries."""
    if memory.dress == "c" and not library_forms.exist:
        memory = replace(memory, dress="plain")
    return memory if memory.kind in DEVICE_KINDS else replace(memory, kind="device", dress="plain")


class Writer:
    def __init__(self, seed, ranks):
        self.dice, self.ranks = random.Random(seed), ranks
        self.steps, self.unmatched, self.numbers = [], [], iter(range(1 << 30))
        # For each rank, the operations that it could wait for now.
        self.matched = [[] for _ in range(ranks)]

    def add(self, rank, action, **arguments):
        self.steps.append(Step(rank, action, arguments))

    def size(self):
        threshold = self.dice.choice(RARE_THRESHOLDS if self.dice.random() < 0.03 else THRESHOLDS)
        return threshold + self.dice.choice([-1, 0, 0, 1, self.dice.randrange(threshold)])

    def memory(self, size):
        choice, kind = self.dice.choice, self.dice.choice(KINDS)
        if self.dice.random() < 0.2:
            kind = choice(["host", "device"])
            return Memory(size, kind, "contiguous", choice([0, 1, 8]), self.dice.getrandbits(32), "c", False, None)
        dresses = DEVICE_DRESSES | ({} if EMULATED else GPU_DRESSES) if kind in DEVICE_KINDS else HOST_DRESSES
        place = size, kind, choice(LAYOUTS), choice([0, 0, 1, 8, 19]), self.dice.getrandbits(32)
        return Memory(*place, choice(["plain"] * 4 + [*dresses]), self.dice.random() < 0.2, choice(HOST_COPIES))

    def two_memories(self, first, second):
        """For one call, which names one stream."""
        memory = self.memory(first)
        other = replace(memory, size=second, seed=memory.seed + 2) if memory.dress == "c" else self.memory(second)
        return [memory, replace(other, own_stream=memory.own_stream)]

    def room_for(self, message):
        return self.memory(message.memory.size + self.dice.choice([0, 0, 0, 1, TOKEN, 40 * KIB]))

    def queue(self, source, dest):
        return [message for message in self.unmatched if (message.source, message.dest) == (source, dest)]

    def message(self, source, dest, *, overtakes=False, pickled=False):
        """The last of a rank's tags is never left unmatched, so a message with it can be received at once."""
        taken = {message.tag for message in self.queue(source, dest)}
        tags = range(source * TAGS_PER_RANK, (source + 1) * TAGS_PER_RANK)
        tag = self.dice.choice([tag for tag in tags if tag not in taken] if overtakes else tags[:-1])
        return Message(source, dest, tag, None if pickled else self.memory(self.size()), next(self.numbers))

    def pair(self):
        return self.dice.randrange(self.ranks), self.dice.randrange(self.ranks)

    def envelope(self, message):
        """A source and tag that match this message before any other."""
        choices = [(message.source, message.tag), (ANY_SOURCE, message.tag)]
        if self.queue(message.source, message.dest)[:1] in ([], [message]):
            choices.append((message.source, ANY_TAG))
        return dict(zip(("source", "tag"), self.dice.choice(choices), strict=True))

    def send(self, message, calls):
        self.add(message.source, "send", call=self.dice.choice(calls), message=message)

    def receive(self, message, calls):
        if message.memory is None:
            options = {"call": self.dice.choice(PICKLE_RECEIVES), "number": message.number}
            self.add(message.dest, "receive_pickle", **options, **self.envelope(message))
        else:
            options = {"call": self.dice.choice(calls), "memory": self.room_for(message), "number": message.number}
            self.add(message.dest, "receive", **options, **self.envelope(message))
        self.matched[message.source].append(("send", message.number))
        self.matched[message.dest].append(("receive", message.number))

    def send_early(self):
        message = self.message(*self.pair(), pickled=self.dice.random() < 0.1)
        self.send(message, NONBLOCKING_SENDS if message.memory else ["isend", "issend", "ibsend", "bsend"])
        self.unmatched.append(message)

    def earliest_like(self, wanted):
        return next(message for message in self.queue(wanted.source, wanted.dest) if message.tag == wanted.tag)

    def receive_late(self):
        if self.unmatched:
            message = self.earliest_like(self.dice.choice(self.unmatched))
            self.receive(message, RECEIVES)
            self.unmatched.remove(message)

    def only_probe(self):
        if self.unmatched:
            message = self.earliest_like(self.dice.choice(self.unmatched))
            self.add(
                message.dest, "probe", number=next(self.numbers), sized=bool(message.memory), **self.envelope(message)
            )

    def receive_early(self):
        message = self.message(*self.pair(), overtakes=True)
        self.receive(message, NONBLOCKING_RECEIVES)
        ready = self.dice.random() < 0.3
        if ready and message.source != message.dest:
            self.add(message.dest, "signal", dest=message.source)
            self.add(message.source, "await_signal", source=message.dest)
        self.send(message, READY_SENDS if ready else NONBLOCKING_SENDS + BLOCKING_SENDS)

    def meet(self):
        ranks, pickled = self.dice.sample(range(self.ranks), 2), self.dice.random() < 0.15
        message = self.message(*ranks, overtakes=True, pickled=pickled)
        self.send(message, ["send", "ssend"] if pickled else BLOCKING_SENDS)
        self.receive(message, RECEIVES)

    def ring(self):
        ranks = self.dice.sample(range(self.ranks), self.dice.randint(1, self.ranks))
        size, call, number = self.size(), self.dice.choice(SHIFTS), next(self.numbers)
        for place, rank in enumerate(ranks):
            source, dest = ranks[place - 1], ranks[(place + 1) % len(ranks)]
            tags = [(each + 1) * TAGS_PER_RANK - 1 for each in (rank, source)]
            memories = self.two_memories(size, size)
            self.add(rank, "shift", call=call, peers=(dest, source), tags=tags, memories=memories, number=number)

    def cancel(self):
        rank, source = self.pair()
        options = {"call": self.dice.choice(NONBLOCKING_RECEIVES), "memory": self.memory(self.size())}
        number = next(self.numbers)
        self.add(
            rank, "receive", **options, number=number, source=self.dice.choice([source, ANY_SOURCE]), tag=UNUSED_TAG
        )
        self.add(rank, "cancel", call=self.dice.choice(["Cancel", "cancel"]), number=number)
        self.matched[rank].append(("receive", number))

    def restart(self):
        """Persistent requests in a ring, started several times with new data."""
        size, number = self.size(), next(self.numbers)
        for rank in range(self.ranks):
            self.add(rank, "repeat", memories=[self.memory(size), self.memory(size)], number=number)

    def complete(self, rank=None, share=0.6):
        rank = self.dice.randrange(self.ranks) if rank is None else rank
        chosen = [key for key in self.matched[rank] if self.dice.random() < share]
        self.matched[rank] = [key for key in self.matched[rank] if key not in chosen]
        self.add(rank, "complete", call=self.dice.choice(COMPLETIONS), keys=chosen, in_c=self.dice.random() < 0.3)

    def broadcast(self):
        size, root, number = self.size(), self.dice.randrange(self.ranks), next(self.numbers)
        call = self.dice.choice(["Bcast", "Bcast", "Ibcast", "Bcast_init"])
        for rank in range(self.ranks):
            memory = self.memory(size)
            memory = in_python(memory) if call == "Bcast_init" and not HAS_SOUND_FORMS else memory
            if not size and memory.layout == "datatype":  # MPICH hangs if that meets a count of 0
                memory = replace(memory, layout="contiguous")
            self.add(rank, "broadcast", call=call, memory=memory, root=root, number=number)

    def collective(self):
        name, block, number = self.dice.choice([*COLLECTIVES]), max(1, self.size() // 8), next(self.numbers)
        call = self.dice.choice([name, name, f"I{name.lower()}", f"{name}_init"])
        on_device, on_nodes = self.dice.random() < 0.5, self.dice.random() < 0.5
        options = {"block": block, "root": self.dice.randrange(self.ranks), "is_spread": on_nodes, "number": number}
        for rank in range(self.ranks):
            memories = self.two_memories(*(block * (count or self.ranks) for count in COLLECTIVES[name]))
            memories = [replace(each, layout="step") if each.layout == "datatype" else each for each in memories]
            if on_device:  # or else nearly every call would have a host array somewhere
                memories = [e if e.kind in DEVICE_KINDS else replace(e, kind="device", dress="plain") for e in memories]
            if call.endswith("_init") and not HAS_SOUND_FORMS:
                memories = list(map(in_python, memories))
            self.add(rank, "collective", name=name, call=call, memories=memories, **options)

    def floats(self):
        """Types and an operation that plain mpi4py lacks."""
        name, choice = (
            self.dice.choice([each for each in COLLECTIVES if "educe" in each or "can" in each]),
            self.dice.choice,
        )
        call = choice([name, f"I{name.lower()}", f"{name}_init" if HAS_SOUND_FORMS else name])
        dtype, kinds = choice(FLOATS), choice([DEVICE_KINDS, DEVICE_KINDS, HOST_KINDS, HOST_KINDS + DEVICE_KINDS])
        options = {
            "block": self.size() // 32 + 1,
            "root": self.dice.randrange(self.ranks),
            "number": next(self.numbers),
        }
        # A library may take float16, or refuse it.
        options |= {"averages": dtype == "float16" or choice([False, True]), "is_spread": choice([False, True])}
        for rank in range(self.ranks):
            self.add(
                rank, "floats", name=name, call=call, dtype=dtype, kind=choice(kinds), step=choice([1, 2]), **options
            )

    def object_collective(self):
        call, root, number = self.dice.choice(OBJECT_COLLECTIVES), self.dice.randrange(self.ranks), next(self.numbers)
        for rank in range(self.ranks):
            self.add(rank, "object_collective", call=call, root=root, number=number)

    def reduce_locally(self):
        size = max(1, self.size())
        memories = [replace(self.memory(size), layout=each, own_stream=False) for each in ("segments", "rows")]
        self.add(self.dice.randrange(self.ranks), "reduce_locally", memories=memories, number=next(self.numbers))

    def staging(self):
        write_staging_step(self)

    def finish(self):
        """What is left is received with both wildcards, into buffers that are all alike."""
        for message in [message for message in self.unmatched if message.memory is None]:
            while message in self.unmatched:
                first = self.earliest_like(message)
                self.receive(first, RECEIVES)
                self.unmatched.remove(first)
        for rank in range(self.ranks):
            if sizes := [message.memory.size for message in self.unmatched if message.dest == rank]:
                self.add(rank, "receive_any", memory=self.memory(max(sizes)), count=len(sizes))
        for message in self.unmatched:
            self.matched[message.source].append(("send", message.number))
        for rank in range(self.ranks):
            self.complete(rank, share=1)


def random_program(seed, ranks, length):
    writer = Writer(seed, ranks)
    weights = {
        writer.send_early: 10,
        writer.receive_late: 7,
        writer.receive_early: 5,
        writer.meet: 3,
        writer.only_probe: 2,
        writer.complete: 3,
        writer.cancel: 1,
        writer.ring: 1.5,
        writer.restart: 0.3,
        writer.broadcast: 0.5,
        writer.collective: 2,
        writer.floats: 1.5,
        writer.object_collective: 1,
        writer.reduce_locally: 0.2,
        writer.staging: 0.8,
    }
    for move in writer.dice.choices(list(weights), list(weights.values()), k=length):
        move()
    writer.finish()
    return writer.steps
