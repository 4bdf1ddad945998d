"""Compiles a trace ahead of time into a C++ library, which later processes load in milliseconds."""

import hashlib
import inspect
import logging
import os
import platform
import shutil
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import CalledProcessError

import torch
from filelock import FileLock
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from modularl_td3.capture import products
from modularl_td3.capture.trace import Trace
from modularl_td3.console import working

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
    path = cache_directory() / f"{_fingerprint(trace)}.pt2"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # runs started together compile once
        if path.exists():
            with suppress(RuntimeError):  # a damaged file is compiled again
                return _load(path, trace.state)
        with working(f"Compiling the {name}"), tempfile.TemporaryDirectory(dir=path.parent) as work:
            package = Path(work, path.name)
            while not _built(trace, package):
                pass
            package.replace(path)
    return _load(path, trace.state)


def _built(trace: Trace, package: Path) -> bool:
    """Return False if a signal for the whole process group ended the compiler, but not us."""
    try:
        _build(trace, package)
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
    with (
        _quietly(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        products.quick_products(trace.graph, onednn=_prefers_onednn()) as graph,
    ):
        aoti_compile_and_package(
            torch.export.export(graph, examples),
            package_path=str(package),
            inductor_configs=dict(CPU_OPTIONS),
        )


def _load(path: Path, state: list[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    # Beneath `aoti_load_package`, whose handling of pytrees costs as much as a small step.
    run = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).boxed_run  # type: ignore
    return lambda arguments: run(arguments + state)


def _fingerprint(trace: Trace) -> str:
    layouts = [(t.shape, t.stride(), t.dtype) for t in (*trace.arguments, *trace.state)]
    machine = (torch.__version__, _processor(), torch.get_num_threads(), compiler_name())
    method = (CPU_OPTIONS, inspect.getsource(products))
    description = (trace.graph.code, layouts, machine, method)
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]


def _prefers_onednn() -> bool:
    """On AMD's processors, PyTorch's usual MKL leaves AVX-512 unused and runs at half the rate."""
    is_amd = "sse4a" in _processor().split()
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and is_wide and torch.backends.mkldnn.is_available()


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
