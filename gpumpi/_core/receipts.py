# cython: language_level=3
"""Lets a collective raise for another rank's failure, though its request is the library's own."""

import sys

# A collective's communicator by its name, its number there, and which start it is; 0 unless it is persistent.
CallName = tuple[int, int, int]
# The calls to which another rank has given no input, with the error that each is to raise.
spoiled_calls: dict[object, Exception] = {}


class Receipt:
    """The payload of such a request."""

    kept: object  # mpi4py's own payload
    name: int
    number: int
    starts: int

    def __del__(self) -> None:
        for call in [*spoiled_calls] if spoiled_calls else ():
            if call[:2] == (self.name, self.number):  # type: ignore[index]
                text = "a collective's result is worthless, and its request was not completed through gpumpi"
                print(f"gpumpi: {text}: {spoiled_calls.pop(call)}", file=sys.stderr, flush=True)


def error_in(payload: object) -> Exception | None:
    """Of a request that has just been completed, and had that payload."""
    receipt: Receipt
    if not spoiled_calls or not isinstance(payload, Receipt):
        return None
    receipt = payload
    return spoiled_calls.pop((receipt.name, receipt.number, receipt.starts), None)


def count_start(payload: object) -> None:
    receipt: Receipt
    if isinstance(payload, Receipt):
        receipt = payload
        receipt.starts += 1
