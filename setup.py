"""Compiles the per-message path: every module that starts with a `# cython:` line."""

import os
import runpy
from pathlib import Path

from Cython.Build import cythonize
from Cython.Compiler.ExprNodes import AnnotationNode
from setuptools import Extension, setup

GENERATED = Path("build/declarations")
# For debugging: with the checks, a window of 16 KiB messages takes 6% longer.
CHECK_NONE = bool(os.environ.get("CHECK_NONE"))
# For tests: `-Og` compiles in a third of the time.
OPTIMISE = os.environ.get("OPTIMISE", "-O2")
# setuptools would reuse modules that were compiled with other options.
BUILD = f"build/{'checked' if CHECK_NONE else 'plain'}{OPTIMISE}"
QUIET = ["-Wno-unused-function", "-Wno-unused-variable", "-Wno-array-bounds"]
DIRECTIVES = {
    # The C types come from the generated declarations, where `int` is a machine integer.
    "annotation_typing": False,
    "infer_types": True,
    "nonecheck": CHECK_NONE,
    "auto_pickle": False,
}
# Cython 3.3.0 infers types from annotations despite that directive. It then drops the code for `each.attribute` from a
# loop over that, and the loop crashes.
AnnotationNode.analyse_as_type = lambda self, scope: None

# Cython's worker processes import this file again.
if __name__ == "__main__":
    modules = sorted(Path("gpumpi").rglob("*.py"))
    sources = [path for path in modules if path.read_text().startswith("# cython:")]
    # Cython does not follow dependencies through declarations that lie apart from their modules.
    changed = runpy.run_path("scripts/declarations.py")["write_all"](sources, set(modules) - set(sources), GENERATED)
    extensions = [
        Extension(
            ".".join(path.with_suffix("").parts),
            [str(path)],
            include_dirs=["."],
            depends=[str(header) for header in Path("gpumpi").rglob("*.h")],
            extra_compile_args=[
                OPTIMISE,
                "-fno-plt",
                "-fomit-frame-pointer",
                "-g0",
                "-include",
                "gpumpi/_base/references.h",
                *QUIET,
            ],
        )
        for path in sources
    ]
    jobs = len(os.sched_getaffinity(0))
    setup(
        ext_modules=cythonize(
            extensions,
            nthreads=jobs,
            force=changed,
            include_path=[".", str(GENERATED)],
            build_dir=f"{BUILD}/c",
            compiler_directives=DIRECTIVES,
        ),
        options={"build": {"build_base": BUILD}, "build_ext": {"parallel": str(jobs)}},
    )
