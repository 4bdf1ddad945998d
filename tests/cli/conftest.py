import sys

import pytest

from modularl_td3.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(line, exits=0):
        capsys.readouterr()
        assert main(line.split()) == exits
        return capsys.readouterr()

    return run
