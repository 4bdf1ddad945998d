"""The kernels, cross-compiled for aarch64 and run under qemu. PyTorch's own calls run here."""

import ctypes
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from modularl_td3.capture import cpu
from modularl_td3.capture.cpu import compiler, executor, libraries
from tests.capture.cpu import test_mixed_programs, test_networks, test_products, test_programs

CXX, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [
    pytest.mark.compiles,
    pytest.mark.skipif(not all(map(shutil.which, (CXX, QEMU))), reason=f"needs {CXX} and {QEMU}"),
]
BASE = 1 << 33
# Maps a file that starts with the list, finds its functions, and runs it. The arguments are the
# file, its size, the numbers of parts and threads, the runtime, and each part's library and name.
HOST = f"""
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
int main(int, char** given) {{
  int file = open(given[1], O_RDWR), count = atoi(given[3]);
  auto list = (void**)mmap((void*){BASE}, atol(given[2]), 3, MAP_SHARED | MAP_FIXED, file, 0);
  for (int n = 0; n < count; n++)
    list[n * {executor.PART_WORDS}] = dlsym(dlopen(given[6 + 2 * n], RTLD_NOW), given[7 + 2 * n]);
  auto execute = (int (*)(void*, int, int))dlsym(dlopen(given[5], RTLD_NOW), "execute");
  return execute(list, count, atoi(given[4])) + 1;
}}
"""


@pytest.fixture(autouse=True)
def on_arm(monkeypatch, tmp_path):
    (tmp_path / "host.cpp").write_text(HOST)
    subprocess.run([CXX, "host.cpp", "-o", "host"], cwd=tmp_path, check=True)
    cross = replace(compiler._describe((shutil.which(CXX),), "DEFAULT"), vector_math=None)
    functions, prepare = [], executor.Executor._prepare

    def build(sources, *_):
        paths = {tmp_path / f"{len(functions)}-{n}.so": one for n, one in enumerate(sources)}
        return [SimpleNamespace(path=path, execute=path.as_posix) for path in cross.build(paths)]

    def address(library, name):
        functions.append((library.path, name))
        return len(functions) - 1

    def prepare_for_qemu(self, steps, works, threads):
        _, parts, (table, waits) = prepare(self, steps, works, threads)
        pointing = [table, *(work.arguments for work in works)]
        arrays = [*pointing, *waits, *(one for work in works for one in work.tables)]
        spans = [(array.ctypes.data, array.nbytes) for array in arrays]
        spans += [(one.data_ptr(), one.nbytes()) for one in (self._arena, *self._sizes)]
        starts = np.cumsum([0, *(size + 64 - size % 64 for _, size in spans)])

        def run():
            memory = np.memmap(tmp_path / "memory", np.uint8, "w+", shape=starts[-1])
            copies = [memory[at : at + size] for (_, size), at in zip(spans, starts, strict=False)]
            for (origin, size), copy in zip(spans, copies, strict=True):
                ctypes.memmove(copy.ctypes.data, origin, size)
            for array, copy in zip(pointing, copies, strict=False):
                for (origin, size), at in zip(spans, starts, strict=False):
                    inside = (origin <= array.ravel()) & (array.ravel() < origin + size)
                    copy.view(np.int64)[inside] += BASE + at - origin
            given = [memory.filename, starts[-1], len(parts), threads, self._functions.execute()]
            given += [word for number in table[:, 0] for word in functions[number]]
            command = [QEMU, "-L", "/usr/aarch64-linux-gnu", tmp_path / "host", *map(str, given)]
            subprocess.run(command, check=True)
            for (origin, size), copy in list(zip(spans, copies, strict=True))[len(arrays) :]:
                ctypes.memmove(origin, copy.ctypes.data, size)
            return -1

        return run, parts, arrays

    monkeypatch.setattr(cpu, "find_compiler", lambda: cross)
    monkeypatch.setattr(libraries, "load_libraries", build)
    monkeypatch.setattr(libraries, "_address", address)
    monkeypatch.setattr(executor.Executor, "_prepare", prepare_for_qemu)


def test_products_agree_and_use_neon(tmp_path):
    test_products.test_biases_and_relus_are_applied_with_the_product()
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "0-0.so"])
    assert listing.count(b"fmla\tv") >= 24  # a whole tile of sums


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_random_programs_agree(seed, teamwork):
    test_networks.check(test_networks.convolution, seed)
    test_networks.check(test_networks.normalisation, seed)
    test_programs.check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_mixed_types_and_special_values_agree(seed):
    test_mixed_programs.check(seed)


@pytest.mark.slow
def test_any_sizes_and_strides_agree():
    test_products.test_the_kernel_multiplies_any_sizes_and_strides()
