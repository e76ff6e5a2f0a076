"""Profiles: for each route, which protocols are best at which size. Read and written as TOML."""

import json
import os
import secrets
import tomllib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gpumpi._base.settings import PROTOCOL_NAMES, SettingError, parse_chunk_size, parse_size

VERSION = 1
ROUTES = ("turns", "side", "node", "host", "network")
THRESHOLDS = ("host_in_turns", "host_side_by_side", "staged", "nccl_between_nodes", "nccl_within_node")
ANY_SIZE = 1 << 62

T = TypeVar("T")
# Each value applies up to its size, and the last size is ANY_SIZE.
BySize = tuple[tuple[int, T], ...]


@dataclass(frozen=True)
class Profile:
    """What it leaves out comes from the built-in one."""

    routes: dict[str, BySize[tuple[str, ...]]] = field(default_factory=dict)
    chunks: dict[str, BySize[int]] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    collectives: dict[str, int] = field(default_factory=dict)  # the size at which each of THRESHOLDS lies
    packets: dict[str, int] = field(default_factory=dict)  # by a queue's route, the most bytes that a call sends so


def default_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "gpumpi" / "profile.toml"


def expect(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{where} must be a {'table' if kind is dict else kind.__name__}, not {value!r}")
    return value


def known(name: object, names: Iterable[str], where: str) -> str:
    if (folded := str(name).strip().lower()) not in names:
        raise ValueError(f"{where}: {name!r} is none of {', '.join(names)}")
    return folded


def table_of(value: Any, keys: Iterable[str], where: str) -> dict[str, Any]:
    table = {}
    for key, item in expect(value, dict, where).items():
        if (name := known(key, keys, where)) in table:
            raise ValueError(f"{where}: {name!r} is there twice")
        table[name] = item
    return table


def by_size(rows: Iterable[tuple[object, T]], where: str) -> BySize[T]:
    parsed = []
    for size, value in rows:
        try:
            parsed.append((ANY_SIZE if str(size).strip().lower() == "any" else parse_size(str(size)), value))
        except ValueError as error:
            raise ValueError(f"{where}: {size!r}: {error}") from None
    sizes = [size for size, _ in parsed]
    if sizes != sorted(set(sizes)) or sizes[-1:] != [ANY_SIZE]:
        raise ValueError(f"{where}: the sizes must rise, and the last entry must be for any size")
    return tuple(parsed)


def parse_route(rows: Any, where: str) -> BySize[tuple[str, ...]]:
    entries = []
    for row in (table_of(each, ("up_to", "protocols"), where) for each in expect(rows, list, where)):
        listed = row.get("protocols")
        if isinstance(listed, str):  # as in GPUMPI_PROTOCOLS
            listed = listed.replace(",", " ").split()
        names = tuple(known(name, PROTOCOL_NAMES, where) for name in expect(listed, list, f"{where}.protocols"))
        if not names:
            raise ValueError(f"{where}.protocols is empty")
        entries.append((row.get("up_to", "any"), names))
    return by_size(entries, where)


def parse_chunks(rows: Any, where: str) -> BySize[int]:
    try:
        entries = [(size, parse_chunk_size(str(chunk))) for size, chunk in expect(rows, list, where)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} must hold pairs of a message size and a chunk size: {error}") from None
    return by_size(entries, where)


def parse_threshold(size: object, where: str, never: int = ANY_SIZE) -> int:
    try:
        return never if str(size).strip().lower() == "never" else parse_size(str(size))
    except ValueError as error:
        raise ValueError(f"{where}: {size!r}: {error}") from None


def parse(text: str) -> Profile:
    try:
        # Text that was copied from a web page has no-break spaces.
        written = tomllib.loads(unicodedata.normalize("NFKC", text))
    except RecursionError:
        raise ValueError("its lists are nested too deeply") from None
    document = {key.lower(): value for key, value in written.items()}
    if str(document.get("version")).strip() != str(VERSION):
        raise ValueError(
            f"its version is {document.get('version', 'missing')}, and this gpumpi reads version {VERSION}"
        )
    table_of(written, ("version", "hardware", "routes", "chunks", "collectives", "packets"), "the top level")
    routes = table_of(document.get("routes", {}), ROUTES, "routes")
    chunks = table_of(document.get("chunks", {}), PROTOCOL_NAMES[1:], "chunks")
    hardware = table_of(document.get("hardware", {}), ("gpu", "mpi"), "hardware")
    collectives = table_of(document.get("collectives", {}), THRESHOLDS, "collectives")
    packets = table_of(document.get("packets", {}), ("p2p", "shared"), "packets")
    return Profile(
        {route: parse_route(rows, f"routes.{route}") for route, rows in routes.items()},
        {name: parse_chunks(rows, f"chunks.{name}") for name, rows in chunks.items()},
        {key: expect(value, str, f"hardware.{key}").strip() for key, value in hardware.items() if value != ""},
        {name: parse_threshold(size, f"collectives.{name}") for name, size in collectives.items()},
        {route: parse_threshold(size, f"packets.{route}", 0) for route, size in packets.items()},
    )


def read(path: Path) -> Profile:
    try:
        return parse(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise ValueError("it is not text in UTF-8") from None


def load(path: Path) -> Profile:
    try:
        return read(path)
    except (OSError, ValueError) as error:
        raise SettingError(f"the profile {path} cannot be used: {error}. GPUMPI_PROFILE=none ignores it") from None


def chosen_path(setting: str | None) -> Path | None:
    if setting is None:
        return default_path() if os.path.exists(default_path()) else None
    return None if setting.lower() == "none" else Path(setting).expanduser()


def format_size(size: int) -> str:
    units = [
        (unit, size >> shift) for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)) if not size % (1 << shift)
    ]
    unit, count = units[0] if units and size else ("B", size)
    return "any" if size == ANY_SIZE else f"{count}{unit}"


def format_threshold(size: int) -> str:
    return "never" if size == ANY_SIZE else format_size(size)


def dump(profile: Profile) -> str:
    """JSON's strings and arrays are TOML's too."""
    lines = [f"version = {VERSION}", "", "[hardware]"]
    lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in profile.hardware.items()]
    for route, rows in profile.routes.items():
        for size, names in rows:
            lines += ["", f"[[routes.{route}]]", f'up_to = "{format_size(size)}"', f"protocols = {json.dumps(names)}"]
    lines += ["", "[chunks]"]
    for name, pairs in profile.chunks.items():
        lines.append(f"{name} = {json.dumps([list(map(format_size, pair)) for pair in pairs])}")
    if profile.packets:
        lines += ["", "[packets]", *(f'{route} = "{format_size(size)}"' for route, size in profile.packets.items())]
    if profile.collectives:
        lines += [
            "",
            "[collectives]",
            *(f'{name} = "{format_threshold(size)}"' for name, size in profile.collectives.items()),
        ]
    return "\n".join(lines) + "\n"


def save(profile: Profile, path: Path) -> None:
    """Atomically: a job that starts meanwhile reads the old profile or the new one."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_text(dump(profile), "utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


BUILT_IN = load(Path(__file__).with_name("builtin.toml"))
