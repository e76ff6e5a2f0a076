"""Random MPI programs that cannot deadlock, and whose matching does not depend on timing.

A program is one list of steps for all ranks, which could run in that order with every send
synchronous. Each rank has tags of its own, so `ANY_SOURCE` with a tag still has one possible match.
"""

import random
from dataclasses import dataclass, field, replace

from mpi4py.MPI import ANY_SOURCE, ANY_TAG

from tests.mpi.support import CHUNK, DEVICE_KINDS, HOST_KINDS, SMALL, TOKEN

KIB = 1024
THRESHOLDS = [1, TOKEN, TOKEN, 256, SMALL, SMALL, CHUNK, 2 * CHUNK, 64 * KIB]
RARE_THRESHOLDS = [256 * KIB, 1024 * KIB, 1536 * KIB, 2048 * KIB]
KINDS = [*HOST_KINDS, *DEVICE_KINDS, "host", "device", "device", "device"]
LAYOUTS = ["contiguous"] * 5 + ["step", "reversed", "rows", "datatype", "segments"]
NONBLOCKING_SENDS = ["Isend", "Isend", "Issend", "Ibsend", "Bsend", "Send_init", "Ssend_init", "Bsend_init"]
BLOCKING_SENDS = ["Send", "Ssend"]
READY_SENDS = ["Rsend", "Irsend", "Rsend_init"]
NONBLOCKING_RECEIVES = ["Irecv", "Recv_init"]
RECEIVES = [*NONBLOCKING_RECEIVES, "Recv", "Recv", "Probe", "Iprobe", "Mprobe", "Improbe"]
COMPLETIONS = ["Wait", "Test", "Waitall", "Testall", "Waitany", "Testany", "Waitsome", "Testsome"]
TAGS_PER_RANK = 4
UNUSED_TAG = 999


@dataclass(frozen=True)
class Memory:
    size: int
    kind: str
    layout: str
    offset: int
    seed: int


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
        choice = self.dice.choice
        return Memory(size, choice(KINDS), choice(LAYOUTS), choice([0, 0, 1, 8, 19]), self.dice.getrandbits(32))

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
            self.add(message.dest, "receive_pickle", number=message.number, **self.envelope(message))
        else:
            options = {"call": self.dice.choice(calls), "memory": self.room_for(message), "number": message.number}
            self.add(message.dest, "receive", **options, **self.envelope(message))
        self.matched[message.source].append(("send", message.number))
        self.matched[message.dest].append(("receive", message.number))

    def send_early(self):
        message = self.message(*self.pair(), pickled=self.dice.random() < 0.1)
        self.send(message, NONBLOCKING_SENDS if message.memory else ["isend", "issend"])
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
            self.add(message.dest, "probe", number=next(self.numbers), **self.envelope(message))

    def receive_early(self):
        message = self.message(*self.pair(), overtakes=True)
        self.receive(message, NONBLOCKING_RECEIVES)
        ready = self.dice.random() < 0.3
        if ready and message.source != message.dest:
            self.add(message.dest, "signal", dest=message.source)
            self.add(message.source, "await_signal", source=message.dest)
        self.send(message, READY_SENDS if ready else NONBLOCKING_SENDS + BLOCKING_SENDS)

    def meet(self):
        message = self.message(*self.dice.sample(range(self.ranks), 2), overtakes=True)
        self.send(message, BLOCKING_SENDS)
        self.receive(message, RECEIVES)

    def ring(self):
        ranks = self.dice.sample(range(self.ranks), self.dice.randint(1, self.ranks))
        size, call, number = self.size(), self.dice.choice(["Sendrecv", "Sendrecv_replace"]), next(self.numbers)
        for place, rank in enumerate(ranks):
            source, dest = ranks[place - 1], ranks[(place + 1) % len(ranks)]
            tags = [(each + 1) * TAGS_PER_RANK - 1 for each in (rank, source)]
            memories = [self.memory(size), self.memory(size)]
            self.add(rank, "shift", call=call, peers=(dest, source), tags=tags, memories=memories, number=number)

    def cancel(self):
        rank, source = self.pair()
        options = {"call": self.dice.choice(NONBLOCKING_RECEIVES), "memory": self.memory(self.size())}
        number = next(self.numbers)
        self.add(
            rank, "receive", **options, number=number, source=self.dice.choice([source, ANY_SOURCE]), tag=UNUSED_TAG
        )
        self.add(rank, "cancel", number=number)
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
        self.add(rank, "complete", call=self.dice.choice(COMPLETIONS), keys=chosen)

    def broadcast(self):
        size, root, number = self.size(), self.dice.randrange(self.ranks), next(self.numbers)
        for rank in range(self.ranks):
            memory = self.memory(size)
            if not size and memory.layout == "datatype":  # MPICH hangs if that meets a count of 0
                memory = replace(memory, layout="contiguous")
            self.add(rank, "broadcast", memory=memory, root=root, number=number)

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
        writer.ring: 1,
        writer.restart: 0.3,
        writer.broadcast: 0.3,
    }
    for move in writer.dice.choices(list(weights), list(weights.values()), k=length):
        move()
    writer.finish()
    return writer.steps
