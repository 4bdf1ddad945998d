"""Loads Inductor's code, whose kernels are strings before PyTorch 2.16, and functions since."""

import runpy
from itertools import count
from types import SimpleNamespace
from unittest import mock

from torch._inductor import async_compile


def load(source, folder):
    """Return the module's names. No kernel is compiled yet."""
    files = (folder / f"{number}.py" for number in count())

    def run(code):
        (file := next(files)).write_text(code)  # Triton reads a kernel's source from its file
        return runpy.run_path(str(file))

    compiler = SimpleNamespace(triton=lambda name, code, **_: run(code)[name], wait=lambda _: None)
    with mock.patch.object(async_compile, "AsyncCompile", lambda: compiler):
        return run(source)
