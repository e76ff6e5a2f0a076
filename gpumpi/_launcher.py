"""Lets `import mpi4py.MPI` give `gpumpi.MPI`, at the moment when the program asks for it.

Not sooner: the program may first set `mpi4py.rc`, or choose its GPU.
"""

import copyreg
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NAME = "mpi4py.MPI"
# mpi4py's modules that need more than gpumpi's `MPI`, and what is done to each once it has been imported.
FINISHES: dict[str, Callable[[ModuleType], None]] = {
    "mpi4py.futures": lambda module: importlib.import_module("gpumpi._executors").adapt(),
    "mpi4py.util.pkl5": lambda module: importlib.import_module("gpumpi.util._pkl5").route_objects(vars(module)),
}


class Finishing(Loader):
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        FINISHES[module.__name__](module)


class Redirect(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if fullname in FINISHES and (spec := PathFinder.find_spec(fullname, path)) is not None:
            spec.loader = Finishing(spec.loader)
            return spec
        # gpumpi's own import of mpi4py must get the real one.
        return ModuleSpec(NAME, self) if fullname == NAME and "gpumpi.MPI" not in sys.modules else None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[NAME]
        importlib.import_module("gpumpi.MPI")


redirect = Redirect()


def is_launching() -> bool:
    """Whether Python is importing the package in order to run `python -m gpumpi`."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("gpumpi", "-mgpumpi")


def is_active() -> bool:
    return redirect in sys.meta_path


def replace_mpi4py_if_asked() -> None:
    if not is_active():
        return
    from gpumpi._api.substitution import REPLACEMENTS, adopt

    # Whatever of the package is imported later would take gpumpi's classes for mpi4py's.
    for home in sys.modules["gpumpi"]._HOMES.values():
        importlib.import_module(f"gpumpi.{home}")
    sys.modules[NAME] = sys.modules["gpumpi.MPI"]
    vars(sys.modules["mpi4py"])["MPI"] = sys.modules[NAME]
    # Pickle would look for mpi4py's own classes under their names, and now find gpumpi's.
    for plain in REPLACEMENTS:
        copyreg.pickle(plain, lambda instance: adopt(instance).__reduce__())
