"""Derives Cython's declaration files from the annotations of the compiled modules.

Compiled classes call each other at C speed only through a `.pxd` that repeats every attribute and
signature. Deriving it keeps one copy, in plain Python that ruff and mypy read. The rules:

- `int`, `bool` and `float` are C's `long long`, `int` and `double`; `X | None` is `X`.
- A class is an extension type, unless it has a base that is not one, or a decorator that is not Cython's. It is
  final unless it has a compiled subclass or overrides a method, which Cython cannot compile in a final class.
- A function is a C function, unless it is decorated, special, a generator, holds a closure, or takes
  keyword-only or variable arguments. Another compiled module that imports it by name calls it as one too. If
  its name starts with an underscore, neither Python nor another module can import it.
- Nor can Python see a method of `Task` or its subclasses, unless a module that is not compiled names it. They run
  for each message, and a visible one first has to look for an override.
- An annotated local of a C function, and an annotated module variable that starts with an underscore, are C variables.
  So `__init__` reaches other objects' attributes through Python, and leaves work that must be quick to a method.

Each module gets two files. It is compiled with the whole one, and other modules see its interface, which leaves out
its locals, its private functions and variables, and the imports that only those need. Cython reads every declaration
that it can reach, and writes code to import each class and variable among them.
"""

import ast
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

C_TYPES = {"int": "long long", "bool": "bint", "float": "double"}
BUILTINS = {"str", "bytes", "list", "dict", "tuple", "set", "type"}
PER_MESSAGE_BASE = "gpumpi._base.task.Task"
CIMPORTS = "cython.cimports."
NO_GC = "cython.no_gc"
PRIVATE = re.compile(r" *@cython\.locals|cdef (?!class )[\w ]+ _\w*(\(|$)")
NEEDS_PYTHON_FRAME = (ast.Lambda, ast.GeneratorExp, ast.Yield, ast.YieldFrom, ast.FunctionDef)


def decorators_of(node: ast.ClassDef) -> set[str]:
    return set(map(ast.unparse, node.decorator_list))


def classes_of(tree: ast.Module) -> list[ast.ClassDef]:
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    return [node for node in classes if decorators_of(node) <= {NO_GC, "cython.cclass"}]


def methods_of(node: ast.ClassDef) -> set[str]:
    return {member.name for member in node.body if isinstance(member, ast.FunctionDef)}


def is_c_function(node: ast.FunctionDef) -> bool:
    if node.decorator_list or node.name.startswith("__"):
        return False
    inner = [child for statement in node.body for child in ast.walk(statement)]
    is_variable = node.args.kwonlyargs or node.args.vararg or node.args.kwarg
    return not is_variable and not any(isinstance(child, NEEDS_PYTHON_FRAME) for child in inner)


def full_names(module: str, tree: ast.Module) -> dict[str, str]:
    """What the names in a module mean, since two modules may each have a class of one name."""
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    names = {each.asname or each.name: f"{node.module}.{each.name}" for node in imports for each in node.names}
    return names | {node.name: f"{module}.{node.name}" for node in tree.body if isinstance(node, ast.ClassDef)}


class Hierarchy:
    """The extension types and C functions of all compiled modules, by their full names."""

    def __init__(self, compiled: Mapping[str, ast.Module], interpreted: Sequence[ast.Module]) -> None:
        bases: dict[str, set[str]] = {}
        self.methods: dict[str, set[str]] = {}
        for module, tree in compiled.items():
            names = full_names(module, tree)
            for node in classes_of(tree):
                bases[names[node.name]] = {names.get(base, base) for base in map(ast.unparse, node.bases)}
                self.methods[names[node.name]] = methods_of(node)
        self.functions = {
            f"{module}.{node.name}"
            for module, tree in compiled.items()
            for node in tree.body
            if isinstance(node, ast.FunctionDef) and is_c_function(node)
        }
        self.ancestors: dict[str, set[str]] = {}
        while more := [name for name in bases.keys() - self.ancestors.keys() if bases[name] <= self.ancestors.keys()]:
            self.ancestors |= {name: bases[name].union(*map(self.ancestors.__getitem__, bases[name])) for name in more}
        self.all_bases = set().union(*bases.values())
        self.named_in_python = {
            node.attr for tree in interpreted for node in ast.walk(tree) if isinstance(node, ast.Attribute)
        }

    def is_final(self, name: str) -> bool:
        overrides = any(self.methods[name] & self.methods[ancestor] for ancestor in self.ancestors[name])
        return name not in self.all_bases and not overrides

    def is_visible(self, function: str, owner: str | None) -> bool:
        per_message = owner is not None and PER_MESSAGE_BASE in {owner, *self.ancestors[owner]}
        return not function.startswith("_") and (not per_message or function in self.named_in_python)


class Declarations:
    """The lines of one module's `.pxd`."""

    def __init__(self, module: str, tree: ast.Module, hierarchy: Hierarchy) -> None:
        self.tree, self.hierarchy, self.names = tree, hierarchy, full_names(module, tree)
        self.classes = [node for node in classes_of(tree) if self.names[node.name] in hierarchy.ancestors]
        self.types = {node.name for node in self.classes}
        self.structs: set[str] = set()

    def c_type(self, annotation: ast.expr | None) -> str:
        match annotation:
            case ast.BinOp(left=left, right=ast.Constant(value=None)) if self.c_type(left) not in C_TYPES.values():
                return self.c_type(left)
            case ast.Subscript(value=ast.Name(id=name)) if name in BUILTINS:
                return name
            case ast.Name(id=name) if name in BUILTINS or name in self.types or name in self.structs:
                return name
        return C_TYPES.get(ast.unparse(annotation), "object") if annotation else "object"

    def imports(self) -> Iterator[str]:
        yield "cimport cython"
        for node in self.tree.body:
            if isinstance(node, ast.ImportFrom) and node.module:
                from_c = node.module.startswith(CIMPORTS)
                for alias in node.names:
                    if alias.name[0].isupper() and (
                        from_c or f"{node.module}.{alias.name}" in self.hierarchy.ancestors
                    ):
                        (self.structs if from_c else self.types).add(alias.asname or alias.name)
                        yield f"from {node.module.removeprefix(CIMPORTS)} cimport {ast.unparse(alias)}"
                    elif f"{node.module}.{alias.name}" in self.hierarchy.functions:
                        yield f"from {node.module} cimport {ast.unparse(alias)}"

    def function(self, node: ast.FunctionDef, owner: str | None = None) -> Iterator[str]:
        if not is_c_function(node):
            return
        inner, signature = [child for statement in node.body for child in ast.walk(statement)], node.args
        variables = [
            f"{child.target.id}={self.c_type(child.annotation).replace('long long', 'cython.longlong')}"
            for child in inner
            if isinstance(child, ast.AnnAssign) and isinstance(child.target, ast.Name)
        ]
        if variables:
            yield f"@cython.locals({', '.join(variables)})"
        required = len(signature.args) - len(signature.defaults)
        parameters = [
            "self" if each.arg == "self" else f"{self.c_type(each.annotation)} {each.arg}{'=*' * (index >= required)}"
            for index, each in enumerate(signature.args)
        ]
        keyword = "cpdef" if self.hierarchy.is_visible(node.name, owner) else "cdef"
        # Cython misspells the error value of a `long long`.
        result = self.c_type(node.returns).replace("long long", "Py_ssize_t")
        # Without an error value, the caller would ask the interpreter after every call whether it has raised.
        error = " except? -1" if self.c_type(node.returns) in C_TYPES.values() else ""
        yield f"{keyword} {result} {node.name}({', '.join(parameters)}){error}"

    def members(self, node: ast.ClassDef) -> Iterator[str]:
        for member in node.body:
            if isinstance(member, ast.AnnAssign):
                c_type = self.c_type(member.annotation)
                yield f"cdef {'' if c_type in self.structs else 'public '}{c_type} {ast.unparse(member.target)}"
            elif isinstance(member, ast.FunctionDef):
                yield from self.function(member, self.names[node.name])

    def lines(self) -> Iterator[str]:
        yield from self.imports()
        for node in self.classes:
            if NO_GC in decorators_of(node):
                yield f"@{NO_GC}"
            if self.hierarchy.is_final(self.names[node.name]):
                yield "@cython.final"
            yield f"cdef class {node.name}{''.join(f'({ast.unparse(base)})' for base in node.bases)}:"
            yield from (f"    {line}" for line in list(self.members(node)) or ["pass"])
        for statement in self.tree.body:
            if isinstance(statement, ast.FunctionDef):
                yield from self.function(statement)
            elif isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target).startswith("_"):
                yield f"cdef {self.c_type(statement.annotation)} {ast.unparse(statement.target)}"


def interface_of(lines: Sequence[str]) -> list[str]:
    kept = [line for line in lines if not PRIVATE.match(line)]
    used = {word for line in kept if not line.startswith("from ") for word in re.findall(r"\w+", line)}
    return [line for line in kept if not line.startswith("from ") or line.split()[-1] in used]


def write_all(sources: Sequence[Path], interpreted: Iterable[Path], folder: Path) -> None:
    """Writes each interface under `interfaces`, and each whole file under a root that is named after its module."""
    trees = {".".join(source.with_suffix("").parts): ast.parse(source.read_text()) for source in sources}
    hierarchy = Hierarchy(trees, [ast.parse(source.read_text()) for source in interpreted])
    # Cython would still find the declarations of a module that has gone.
    shutil.rmtree(folder, ignore_errors=True)
    for source, (module, tree) in zip(sources, trees.items(), strict=True):
        whole = list(Declarations(module, tree, hierarchy).lines())
        for root, lines in ((module, whole), ("interfaces", interface_of(whole))):
            target = folder / root / source.with_suffix(".pxd")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text("\n".join(lines) + "\n")
