"""Compiles a trace ahead of time into a C++ library, which later processes load in milliseconds."""

import hashlib
import os
import platform
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import TypeVar

import torch
from filelock import FileLock
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from modularl_td3.capture import products
from modularl_td3.capture.trace import Trace
from modularl_td3.console import quietly, working

Loaded = TypeVar("Loaded")

# Random numbers come from torch's own generator: eager and compiled runs see the same noise.
INDUCTOR_OPTIONS = {"fallback_random": True}
CPU_OPTIONS = INDUCTOR_OPTIONS | {"aot_inductor.enable_line_tables": False}


def compiler_name() -> str:
    return os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))


def has_compiler() -> bool:
    return shutil.which(compiler_name()) is not None


def cache_directory() -> Path:
    """Inductor's own default is a temporary folder, which a reboot would empty."""
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not chosen or chosen == default_cache_dir():  # PyTorch sets the variable if nobody has
        chosen = os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or Path.home() / ".cache", "modularl_td3")


def compile_for_cpu(trace: Trace, name: str) -> Callable[[list[Tensor]], list[Tensor]]:
    if products.has_kernel():
        build_kernel = partial(products.build_kernel, compiler_name())
        _cached(f"{products.fingerprint(kernel=True)}.so", build_kernel, products.load_kernel)
    run = _cached(
        f"{_fingerprint(trace)}.pt2", partial(_build, trace), _load, f"Compiling the {name}"
    )
    state = trace.state
    return lambda arguments: run(arguments + state)


def _cached(
    name: str, build: Callable[[Path], None], load: Callable[[Path], Loaded], task: str = ""
) -> Loaded:
    path = cache_directory() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # runs started together compile once
        if path.exists():
            with suppress(RuntimeError, OSError):  # a damaged file is compiled again
                return load(path)
        notice = working(task) if task else nullcontext()
        with notice, tempfile.TemporaryDirectory(dir=path.parent) as work:
            while not _completes(partial(build, Path(work, name))):
                pass
            Path(work, name).replace(path)
    return load(path)


def _completes(build: Callable[[], None]) -> bool:
    """Return False if a signal to the whole process group ended the compiler, but not us."""
    try:
        build()
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, CalledProcessError):
            cause = cause.__cause__ or cause.__context__
        if cause is None or -cause.returncode not in (signal.SIGINT, signal.SIGTERM):
            raise
        return False
    return True


def _build(trace: Trace, package: Path) -> None:
    from torch._inductor import aoti_compile_and_package  # slow, and a warm start has no use for it

    inputs = (*trace.arguments, *trace.state)
    # Only layouts matter. Fresh memory keeps the compiler from seeing, or touching, the state.
    examples = tuple(t.new_empty_strided(t.shape, t.stride()) for t in inputs)
    with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        aoti_compile_and_package(
            torch.export.export(products.with_quick_products(trace.graph), examples),
            package_path=str(package),
            inductor_configs=CPU_OPTIONS | products.kernel_options(),
        )


def _load(path: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    # Beneath `aoti_load_package`, whose handling of pytrees costs as much as a small step.
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).boxed_run  # type: ignore


def _fingerprint(trace: Trace) -> str:
    layouts = [(t.shape, t.stride(), t.dtype) for t in (*trace.arguments, *trace.state)]
    machine = (_processor(), torch.get_num_threads(), compiler_name())
    options = (CPU_OPTIONS, products.fingerprint(kernel=False))
    description = (trace.graph.code, layouts, machine, options)
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]


def _processor() -> str:
    """The library uses every instruction of this CPU, and a cluster may share one home folder."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.processor()
