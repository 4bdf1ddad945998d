"""Finds the C++ compiler, chooses its flags, and runs it."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-w")
AVX2 = ("-mavx2", "-mfma")
AVX512 = (*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512")
# None of these changes a value. Without built-ins, sin and cos are not joined into a scalar call.
LOOP_FLAGS = (
    *("-fopenmp-simd", "-ftree-vectorize", "-ffp-contract=off", "-fwrapv"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-builtin"),
)
# GCC would move work into the branches of a choice, and then not vectorise it.
GCC_LOOP_FLAGS = ("-fno-tree-sink", "-fno-thread-jumps", "-fno-tree-pre")


class CompilerError(RuntimeError):
    """There is no compiler, or it does not work. The message is the same for every step."""


class Source(NamedTuple):
    text: str
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    thread_flags: tuple[str, ...]
    loop_flags: tuple[str, ...]
    vector_math: ctypes.CDLL | None

    def build(self, sources: dict[Path, Source]) -> Generator[Path, None, None]:
        """Compile each source to its path, several at a time, and yield the paths in order."""
        waiting = deque(sources.items())
        running: deque[tuple[Path, subprocess.Popen]] = deque()
        with ExitStack() as stack:
            while waiting or running:
                while waiting and len(running) < (os.cpu_count() or 1):
                    library, source = waiting.popleft()
                    running.append((library, stack.enter_context(self._start(library, source))))
                    stack.callback(_end, running[-1][1])
                library, process = running.popleft()
                output = process.communicate()[0]
                if process.returncode:
                    raise CompilerError(self._complaint(output, process.returncode))
                yield library

    def _start(self, library: Path, source: Source) -> subprocess.Popen:
        library.with_suffix(".cpp").write_text(source.text, "utf-8")
        files = [library.with_suffix(".cpp").name, "-o", library.name]
        return subprocess.Popen(
            [*self.command, *files, *source.flags],
            cwd=library.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is ours to act on, and must not look like a failure
        )

    def _complaint(self, output: str, status: int) -> str:
        lines = output.strip().splitlines() or [f"exit status {status}"]
        first = next((line for line in lines if "error" in line.lower()), lines[0])
        return f"The C++ compiler {self.command[0]} failed ({first.strip()})"


def find_compiler() -> Compiler:
    name = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    words = [name] if shutil.which(name) else shlex.split(name)  # such as "ccache g++"
    path = shutil.which(words[0]) if words else None
    if path is None:
        raise CompilerError(f"Found no C++ compiler ({name}; install it or set CXX)")
    command = (str(Path(path).absolute()), *words[1:])
    return _describe(command, torch.backends.cpu.get_cpu_capability())


@cache
def _describe(command: tuple[str, ...], capability: str) -> Compiler:
    answer = subprocess.run([*command, "--version"], capture_output=True, check=False)
    version = answer.stdout.decode(errors="replace").partition("\n")[0]
    gcc = "clang" not in version
    vector_math = None
    if gcc and sys.platform == "linux" and platform.machine() == "x86_64":
        # Loaded for all to see, and not linked: a compiler may bring a C library that lacks it.
        with suppress(OSError):  # not glibc
            vector_math = ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    return Compiler(
        command=(*command, *FLAGS, *{"AVX2": AVX2, "AVX512": AVX512}.get(capability, ())),
        version=f"{version} {platform.machine()} {platform.libc_ver()}",
        # Only there is it the OpenMP that PyTorch has loaded, and a second one would fight it.
        thread_flags=("-fopenmp",) * (gcc and sys.platform == "linux"),
        loop_flags=LOOP_FLAGS + GCC_LOOP_FLAGS * gcc,
        vector_math=vector_math,
    )


def _end(process: subprocess.Popen) -> None:
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
