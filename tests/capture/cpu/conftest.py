import pytest
import torch

from modularl_td3.capture.cpu import executor, schedule


@pytest.fixture
def teamwork(monkeypatch):
    """Three threads share even the smallest steps, so that a missing wait shows."""
    monkeypatch.setattr(executor, "LEAST_WORK_FOR_A_TEAM", 0)
    monkeypatch.setattr(executor.ThreadChoice, "start", lambda _, threads: threads)
    for name, value in {"LEAST_TO_DIVIDE": 64, "ALWAYS_DIVIDED": 2048, "HANDOVER": 0}.items():
        monkeypatch.setattr(schedule, name, value)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
