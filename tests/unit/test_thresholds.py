"""tests/thresholds.toml lists every numeric constant of the package, with a test of both sides of each threshold."""

import ast
import re
import tomllib

from tests.launching import ROOT

PACKAGE, TESTS = ROOT / "gpumpi", ROOT / "tests"
LISTED = tomllib.loads((TESTS / "thresholds.toml").read_text())
GROUPS = ("not_thresholds", "timing")


def is_number(node):
    return type(getattr(node, "value", None)) in (int, float) or getattr(node, "id", None) in ("KIB", "MIB", "GIB")


def in_python(text):
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and any(map(is_number, ast.walk(statement))):
            for target in getattr(statement, "targets", None) or [statement.target]:
                yield from (node.id for node in ast.walk(target) if getattr(node, "id", "").isupper())


def in_c(text):
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
    for body in re.findall(r"\benum\b[^{;]*\{(.*?)\}", text, re.DOTALL):
        yield from re.findall(r"\b([A-Z_]\w*)\s*=(?!=)", body)
    yield from re.findall(r"#define (\w+) +\(?\d", text)


def constants():
    readers = {".py": in_python, ".h": in_c, ".cu": in_c}
    for path in PACKAGE.rglob("*"):
        if path.suffix in readers and not path.is_relative_to(PACKAGE / "tools"):
            yield from ((path.relative_to(PACKAGE).as_posix(), name) for name in readers[path.suffix](path.read_text()))


def entries():
    return [(file, key, value) for file, table in LISTED.items() for key, value in table.items()]


def test_the_readers_find_constants():
    assert [*in_python("A, _B = 1, KIB\nC: int = -2.5\nD = 'x'\nE = True\nf = 3")] == ["A", "_B", "C"]
    assert [*in_c("enum { A, B = 2, /* C = 3 */ D = B == 2 };\n#define E (1 << 4)\n#define F(x) 1")] == ["B", "D", "E"]


def test_every_constant_is_listed_once_and_none_that_is_gone():
    names = [
        (file, name)
        for file, key, value in entries()
        if not key.startswith("`")
        for name in (value if key in GROUPS else key).split()
    ]
    found = set(constants())
    assert sorted(found - set(names)) == [], "add these to tests/thresholds.toml, with a test of both sides"
    assert sorted(set(names) - found) == [], "remove these from tests/thresholds.toml"
    assert len(names) == len(found)


def test_every_quoted_literal_is_still_there():
    quoted = [(file, key.strip("`")) for file, key, _ in entries() if key.startswith("`")]
    assert [(file, text) for file, text in quoted if text not in (PACKAGE / file).read_text()] == []


def test_every_named_test_exists():
    existing = {
        f"{path.name}::{name}"
        for path in TESTS.rglob("test_*.py")
        for name in re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
    }
    named = [value for _, key, value in entries() if key not in GROUPS and not value.startswith("untested: ")]
    assert all(named) and sorted(set(" ".join(named).split()) - existing) == []
