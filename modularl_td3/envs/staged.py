"""Environments that are torch code on both sides of a simulator's own graphs."""

from abc import abstractmethod

from torch import Tensor

from modularl_td3.envs.base import BatchedEnv, Observation, Outcome


class StagedEnv(BatchedEnv):
    """Steps and resets in three stages each, so that a collector can capture the outer ones.

    The methods named `begin_…` and `end_…` are pure torch code that changes state only in place.
    Those named `run_…` are the simulator's, and are never traced.
    """

    @abstractmethod
    def begin_step(self, action: Tensor) -> None: ...

    @abstractmethod
    def run_step(self) -> None: ...

    @abstractmethod
    def end_step(self) -> Outcome: ...

    @abstractmethod
    def begin_restart(self, mask: Tensor) -> None: ...

    @abstractmethod
    def run_restart(self) -> None: ...

    @abstractmethod
    def end_restart(self, mask: Tensor) -> Observation: ...

    def advance(self, action: Tensor) -> Outcome:
        self.begin_step(action)
        self.run_step()
        return self.end_step()

    def restart(self, mask: Tensor) -> Observation:
        self.begin_restart(mask)
        self.run_restart()
        return self.end_restart(mask)
