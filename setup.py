"""Builds the engine. The frameworks' ops ship as source, and are compiled where they run."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("kps/engine/csrc")


class ParallelBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda file: compile_files([file], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(ext)


engine = Extension(
    "kps.engine._engine",
    sources=sorted(map(str, CSRC.rglob("*.cc"))),
    depends=sorted(map(str, CSRC.rglob("*.h"))),
    include_dirs=[str(CSRC)],
    language="c++",
    py_limited_api=True,  # It is a plain C library, so one wheel serves every Python.
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-fvisibility=hidden"),
        "-ffp-contract=off",  # Fused multiply-adds would make the bits depend on the processor.
        "-fno-math-errno",  # Or no loop with a square root would be vectorised.
    ],
    # The ops find the loaded engine by this name.
    extra_link_args=["-pthread", "-ldl", "-Wl,-soname,libkps_engine.so"],
)

# `ops` and `callbacks` have symlinks in `kps`, but a source distribution leaves those out.
LINKED = {f"kps.{name}" for name in find_packages(include=["ops*", "callbacks*"])}
PACKAGES = sorted({*find_packages(include=["kps", "kps.*"]), *LINKED})

setup(
    packages=PACKAGES,
    package_dir={"kps": "kps", "kps.ops": "ops", "kps.callbacks": "callbacks"},
    package_data={
        "kps": ["py.typed"],
        "kps.engine": ["csrc/kps.h"],
        **{f"kps.ops{part}": ["csrc/*"] for part in ("", ".tensorflow", ".jax")},
    },
    include_package_data=False,
    ext_modules=[engine],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
