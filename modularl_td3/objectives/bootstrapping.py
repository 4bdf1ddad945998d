"""The Bellman backup, through TorchRL's value estimators."""

from dataclasses import dataclass
from typing import Any, Self

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.objectives import ValueEstimators
from torchrl.objectives.utils import dispatch_value_estimator

from modularl_td3 import checks
from modularl_td3.internals.torchrl import (
    HookedLoss,
    estimator_settings,
    loss_device,
    present_estimator,
)
from modularl_td3.objectives import batches


class BootstrappingLoss(HookedLoss):
    """A loss with TD3's keys and a value estimator, whose buffer holds the discount."""

    @dataclass
    class Keys:
        action: NestedKey = "action"
        state_action_value: NestedKey = "state_action_value"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"

    bootstraps: bool  # False while γ is 0, when the next state need not be looked at
    default_keys = Keys
    default_value_estimator = ValueEstimators.TD0
    SUPPORTED_VALUE_ESTIMATORS: tuple[ValueEstimators, ...] = (
        ValueEstimators.TD0,
        ValueEstimators.TD1,
        ValueEstimators.TDLambda,
    )

    @property
    def gamma(self) -> Tensor:
        return present_estimator(self).gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self.gamma.fill_(checks.fraction("gamma", gamma))
        self.bootstraps = gamma != 0

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Choose TD(0), TD(1) or TD(λ). The discount stays as it is unless `gamma` is given."""
        value_type, settings = estimator_settings(self, value_type, **hyperparams)
        if value_type is not None:
            settings = {"value_network": None, "device": loss_device(self), **settings}
            settings["gamma"] = checks.fraction("gamma", settings["gamma"])
            supported = self.SUPPORTED_VALUE_ESTIMATORS
            dispatch_value_estimator(self, value_type, supported=supported, **settings)
        self._keys_changed()
        self._read_gamma()
        return self

    def bootstrap(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        """Return r + γⁿ (1 - terminated) `next_value`, or what another estimator makes of it."""
        return self._returns(batch, next_value.unsqueeze(-1)).squeeze(-1)

    def _returns(self, batch: TensorDictBase, next_values: Tensor) -> Tensor:
        """Bootstrap from each of [..., K] values."""
        outcome = batches.outcome(batch, self.tensor_keys, next_values)
        return self.value_estimator.value_estimate(outcome)

    def _terminated(self, batch: TensorDictBase, like: Tensor) -> Tensor:
        keys = self.tensor_keys
        return batches.outcome(batch, keys, like)["next", keys.terminated]

    def _keys_changed(self) -> None:
        keys = self.tensor_keys
        flags = {"reward": keys.reward, "done": keys.done, "terminated": keys.terminated}
        self.value_estimator.set_keys(value=keys.state_action_value, **flags)

    def _read_gamma(self) -> None:
        gamma = getattr(self, "gamma", None)
        self.bootstraps = gamma is None or gamma.is_meta or bool(gamma.any())
