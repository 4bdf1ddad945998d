import subprocess
import sys

from modularl_td3.internals import multiprocessing as internals

# Loads the one file, which spares both processes the import of PyTorch.
SCRIPT = f"""
import multiprocessing, runpy

print(__name__, runpy.run_path({internals.__file__!r})["is_importing_main"](), flush=True)
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process().start()
"""


def test_only_a_child_is_importing_its_parents_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    output = subprocess.check_output([sys.executable, script], text=True)
    assert output.splitlines() == ["__main__ False", "__mp_main__ True"]
