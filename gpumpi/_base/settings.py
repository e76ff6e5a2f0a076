"""The `GPUMPI_*` environment variables, read once into one immutable object."""

import difflib
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from types import TracebackType
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PROTOCOL_NAMES = ("eager", "staged", "shared", "p2p", "aware")
# Programs depend on small sends not waiting for their receiver, so no setting takes these from `eager`.
ALWAYS_EAGER = 4 * KIB
SMALLEST_CHUNK, LARGEST_CHUNK = 256, GIB


class SettingError(ValueError):
    """A setting or a profile that cannot be used."""


def parse_size(text: str, least: int = 0, most: int = 1 << 60) -> int:
    """Bytes in `4096`, `64M`, `64 MiB` or `1.5g`. Every unit is a power of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower().replace("_", ""))
    if not match or (match[2] is None and "." in match[1]):
        raise ValueError("expected a size such as 4096, 512K or 64MiB")
    size = int(Fraction(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if not least <= size <= most:
        raise ValueError(f"must be at least {least} bytes" if size < least else f"must be at most {most} bytes")
    return size


def parse_chunk_size(text: str) -> int:
    # Whole 16-byte words keep the kernel on its widest loads.
    return parse_size(text, SMALLEST_CHUNK, LARGEST_CHUNK) // 16 * 16


def parse_protocols(text: str) -> frozenset[str]:
    names = {name for name in re.split(r"[\s,;]+", text.lower().removeprefix("^")) if name}
    if not names or not names <= set(PROTOCOL_NAMES):
        raise ValueError(f"expected names out of {', '.join(PROTOCOL_NAMES)}, or ^ and then the names to leave out")
    return frozenset({"eager"} | (set(PROTOCOL_NAMES) - names if text.startswith("^") else names))


def parse_switch(text: str) -> bool:
    if text.lower() not in ("1", "on", "yes", "true", "0", "off", "no", "false"):
        raise ValueError("expected on or off (or yes, no, true, false, 1, 0)")
    return text.lower() in ("1", "on", "yes", "true")


def parse_awareness(text: str) -> bool | None:
    try:
        return None if text.lower() == "auto" else parse_switch(text)
    except ValueError:
        raise ValueError("expected auto, yes or no") from None


def parse_collectives(text: str) -> str:
    if text.lower() not in ("auto", "staged", "gpu"):
        raise ValueError("expected auto, staged or gpu")
    return text.lower()


def parse_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(text.lower().removesuffix("s"))) < math.inf:
            return seconds
    raise ValueError("expected a number of seconds, or 0 for never")


@dataclass(frozen=True)
class Settings:
    """Each field is the variable `GPUMPI_<FIELD>`; docs/settings.md explains them."""

    protocols: frozenset[str] = frozenset(PROTOCOL_NAMES)
    eager_limit: int | None = None
    chunk_size: int | None = None
    pinned_limit: int = 128 * MIB
    outbox_limit: int = 64 * MIB
    mapped_limit: int | None = None
    direct: bool = True
    apart: bool = False
    switches: bool = True
    register: bool = True
    cuda_aware: bool | None = None
    gdrcopy: bool | None = None
    gpudirect: bool = False
    profile: str | None = None
    stall_warning: float = 60.0
    nvtx: bool = False
    report: bool = False
    standby: bool = True
    collectives: str = "auto"
    nccl: bool | None = None


PARSERS: dict[str, Callable[[str], Any]] = {
    "GPUMPI_PROTOCOLS": parse_protocols,
    "GPUMPI_EAGER_LIMIT": lambda text: parse_size(text, ALWAYS_EAGER),
    "GPUMPI_CHUNK_SIZE": parse_chunk_size,
    "GPUMPI_PINNED_LIMIT": parse_size,
    "GPUMPI_OUTBOX_LIMIT": parse_size,
    "GPUMPI_MAPPED_LIMIT": parse_size,
    "GPUMPI_DIRECT": parse_switch,
    "GPUMPI_APART": parse_switch,
    "GPUMPI_SWITCHES": parse_switch,
    "GPUMPI_REGISTER": parse_switch,
    "GPUMPI_CUDA_AWARE": parse_awareness,
    "GPUMPI_GDRCOPY": parse_awareness,
    "GPUMPI_GPUDIRECT": parse_switch,
    "GPUMPI_PROFILE": str,
    "GPUMPI_STALL_WARNING": parse_seconds,
    "GPUMPI_NVTX": parse_switch,
    "GPUMPI_REPORT": parse_switch,
    "GPUMPI_STANDBY": parse_switch,
    "GPUMPI_COLLECTIVES": parse_collectives,
    "GPUMPI_NCCL": parse_awareness,
}


def read_settings(environment: Mapping[str, str]) -> Settings:
    values = {}
    for name, raw in environment.items():
        text = raw.strip().strip("\"'").strip()
        if not name.upper().startswith("GPUMPI_") or not text:
            continue
        if name.upper() in PARSERS:
            try:
                values[name.lower().removeprefix("gpumpi_")] = PARSERS[name.upper()](text)
            except ValueError as error:
                raise SettingError(f"{name}={raw!r}: {error}") from None
        # Only near misses: a site may well have a GPUMPI_ROOT of its own.
        elif meant := difflib.get_close_matches(name.upper(), PARSERS, 1, cutoff=0.88):
            raise SettingError(f"{name} is not a setting; did you mean {meant[0]}?")
    return Settings(**values)


def report_briefly_in_tools() -> None:
    """The package reads its settings before a tool's `main` starts, so `main` cannot catch the error."""
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else os.path.basename("".join(sys.argv[:1]))
    if tool := re.fullmatch(r"gpumpi(?:-|\.tools\.)(bench|check|info|tune)", program):

        def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            if isinstance(error, SettingError):
                sys.stderr.write(f"gpumpi-{tool[1]}: error: {error}\n")
                # MPI's finalisation would wait for ever for ranks whose own settings are fine.
                signal.alarm(2)
            else:
                sys.__excepthook__(kind, error, traceback)

        sys.excepthook = report


report_briefly_in_tools()
settings = read_settings(os.environ)
