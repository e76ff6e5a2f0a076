"""Compiles the per-message path: every module that starts with a `# cython:` line."""

import os
import runpy
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

GENERATED = Path("build/declarations")
DIRECTIVES = {
    # The C types come from the generated declarations, where `int` is a machine integer.
    "annotation_typing": False,
    "infer_types": True,
    "nonecheck": True,
    "auto_pickle": False,
}

# Cython's worker processes import this file again.
if __name__ == "__main__":
    sources = [path for path in sorted(Path("gpumpi").rglob("*.py")) if path.read_text().startswith("# cython:")]
    runpy.run_path("scripts/declarations.py")["write_all"](sources, GENERATED)
    extensions = [
        Extension(
            ".".join(path.with_suffix("").parts),
            [str(path)],
            include_dirs=["."],
            depends=[str(header) for header in Path("gpumpi").rglob("*.h")],
            extra_compile_args=["-O2", "-g0", "-Wno-unused-function", "-Wno-unused-variable", "-Wno-array-bounds"],
        )
        for path in sources
    ]
    jobs = len(os.sched_getaffinity(0))
    setup(
        ext_modules=cythonize(
            extensions, nthreads=jobs, include_path=[".", str(GENERATED)], build_dir="build/c", compiler_directives=DIRECTIVES
        ),
        options={"build_ext": {"parallel": jobs}},
    )
