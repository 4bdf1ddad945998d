"""Compiles a trace ahead of time into a C++ library, which later processes load in milliseconds."""

import hashlib
import logging
import os
import platform
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from modularl_td3.capture.trace import Trace
from modularl_td3.console import working

# Random numbers come from torch's own generator: eager and compiled runs see the same noise.
INDUCTOR_OPTIONS = {"fallback_random": True}


def compiler_name() -> str:
    return os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))


def has_compiler() -> bool:
    return shutil.which(compiler_name()) is not None


def cache_directory() -> Path:
    """Inductor's own default is a temporary folder, which a reboot would empty."""
    root = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(root or Path.home() / ".cache", "modularl_td3")


def compile_for_cpu(trace: Trace, name: str) -> Callable[[list[Tensor]], list[Tensor]]:
    path = cache_directory() / f"{_fingerprint(trace)}.pt2"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # runs started together compile once
        if path.exists():
            with suppress(RuntimeError):  # a damaged file is compiled again
                return _load(path, trace.state)
        with working(f"Compiling the {name}"), tempfile.TemporaryDirectory(dir=path.parent) as work:
            package = Path(work, path.name)
            _build(trace, package)
            package.replace(path)
    return _load(path, trace.state)


def _build(trace: Trace, package: Path) -> None:
    from torch._inductor import aoti_compile_and_package  # slow, and a warm start has no use for it

    inputs = (*trace.arguments, *trace.state)
    # Only layouts matter. Fresh memory keeps the compiler from seeing, or touching, the state.
    examples = tuple(t.new_empty_strided(t.shape, t.stride()) for t in inputs)
    with _quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        program = torch.export.export(trace.graph, examples)
        aoti_compile_and_package(
            program, package_path=str(package), inductor_configs=dict(INDUCTOR_OPTIONS)
        )


def _load(path: Path, state: list[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    # Beneath `aoti_load_package`, whose handling of pytrees costs as much as a small step.
    run = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).boxed_run  # type: ignore
    return lambda arguments: run(arguments + state)


def _fingerprint(trace: Trace) -> str:
    layouts = [(t.shape, t.stride(), t.dtype) for t in (*trace.arguments, *trace.state)]
    machine = (torch.__version__, _processor(), torch.get_num_threads(), compiler_name())
    description = (trace.graph.code, layouts, machine, INDUCTOR_OPTIONS)
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]


def _processor() -> str:
    """The library uses every instruction of this CPU, and a cluster may share one home folder."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.processor()


@contextmanager
def _quietly() -> Iterator[None]:
    """Inductor reports on its own internals, such as that a CPU build found no CUDA runtime."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
