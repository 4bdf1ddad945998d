"""The update of DQN, on TorchRL's loss."""

from tensordict.nn import TensorDictModuleBase

from modularl_td3 import defaults
from modularl_td3.learners.learner import Learner
from modularl_td3.objectives.dqn import DQNLoss
from modularl_td3.objectives.phase import LearningRate


class DQNLearner(Learner):
    """Trains a Q network, and moves its target softly after every update.

    Args:
        network: writes "action_value" and the greedy "action", an index.
        double_dqn: whether the online network chooses the target's action.
        loss_function: "l2", "l1" or "smooth_l1" (Huber).

    The other arguments are those of `Learner` and `Phase`.
    """

    _fixed = (*Learner._fixed, "gamma", "double_dqn", "loss_function")

    def __init__(
        self,
        network: TensorDictModuleBase,
        *,
        gamma: float = 0.99,
        double_dqn: bool = True,
        loss_function: str = "l2",
        lr: LearningRate | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        max_grad_norm: float | None = None,
        tau: float = defaults.TAU,
        batch_size: int = defaults.BATCH_SIZE,
        compile: bool = True,
    ) -> None:
        loss = DQNLoss(
            network, action_space="categorical", loss_function=loss_function, double_dqn=double_dqn
        )
        loss.make_value_estimator(gamma=gamma)
        super().__init__(
            loss,
            lr=lr,
            betas=betas,
            eps=eps,
            max_grad_norm=max_grad_norm,
            tau=tau,
            batch_size=batch_size,
            compile=compile,
        )
