"""Puts kernels into source files, and finds their functions in the compiled libraries."""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from modularl_td3.capture.cpu.cache import load_libraries
from modularl_td3.capture.cpu.compiler import Compiler, Source
from modularl_td3.capture.cpu.formulas import LIBRARY_FUNCTIONS

LINES_PER_FILE = 500  # files are compiled side by side
FOLDER = Path(__file__).parent


@dataclass
class Functions:
    execute: Callable[..., int]
    multiply: int  # addresses
    kernels: dict[str, int]  # by body


def load_functions(bodies: Iterable[str], compiler: Compiler, task: str) -> Functions:
    files: list[list[str]] = []
    lines = LINES_PER_FILE
    for body in dict.fromkeys(bodies):
        if lines >= LINES_PER_FILE:
            files.append([])
            lines = 0
        files[-1].append(body)
        lines += body.count("\n")
    sources = [_runtime(compiler), *(_kernel_source(file, compiler) for file in files)]
    runtime, *libraries = load_libraries(sources, compiler, task)
    kernels = {
        body: _address(library, f"kernel_{number}")
        for file, library in zip(files, libraries, strict=True)
        for number, body in enumerate(file)
    }
    return Functions(runtime.execute, _address(runtime, "multiply"), kernels)


def _runtime(compiler: Compiler) -> Source:
    text = "".join((FOLDER / name).read_text("utf-8") for name in ("products.cpp", "runtime.cpp"))
    return Source(text, ("-ffp-contract=fast", *compiler.thread_flags))


def _kernel_source(bodies: list[str], compiler: Compiler) -> Source:
    functions = [
        f'extern "C" void kernel_{n}(const Index* arguments, Index begin, Index end) {{\n{body}\n}}'
        for n, body in enumerate(bodies)
    ]
    prelude = (FOLDER / "prelude.h").read_text("utf-8")
    text = "\n".join([_declarations(compiler.vector_math), prelude, *functions])
    return Source(text, compiler.loop_flags)


@cache
def _declarations(vector_math: ctypes.CDLL | None) -> str:
    """Declare the C library's functions, and say which of them glibc also has for vectors."""
    lines = []
    for name, count in LIBRARY_FUNCTIONS.items():
        vectorised = hasattr(vector_math, f"_ZGVbN4{'v' * count}_{name}f")
        attributes = "const, nothrow" + ', simd("notinbranch")' * vectorised
        for kind, suffix in (("double", ""), ("float", "f")):
            parameters = ", ".join(f"{kind} {letter}" for letter in "xy"[:count])
            lines.append(
                f'extern "C" {kind} {name}{suffix}({parameters}) __attribute__(({attributes}));'
            )
        call = f"{name}f({', '.join('xy'[:count])})"
        lines.append(f"static inline float {name}({parameters}) {{ return {call}; }}")
    return "\n".join(lines)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
