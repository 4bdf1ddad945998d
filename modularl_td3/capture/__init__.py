"""Turns a step of tensor code into one compiled call. Knows nothing of reinforcement learning."""

from modularl_td3.capture.captured import Captured

__all__ = ["Captured"]
