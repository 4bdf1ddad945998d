"""The update of DQN, on TorchRL's loss."""

from dataclasses import replace

from tensordict.nn import TensorDictModuleBase

from modularl_td3.learners.learner import DEFAULT_LR, Learner
from modularl_td3.objectives.dqn import DQNLoss
from modularl_td3.objectives.phase import BETAS, EPSILON, LearningRate


class DQNLearner(Learner):
    """Trains a Q network, and moves its target softly after every update.

    Args:
        network: writes "action_value" and the greedy "action", an index.
        double_dqn: whether the online network chooses the target's action.
        loss_function: "l2", "l1" or "smooth_l1" (Huber).

    The other arguments are those of `Learner` and `Phase`.
    """

    _fixed = (
        *Learner._fixed,
        "gamma",
        "double_dqn",
        "loss_function",
        "betas",
        "eps",
        "max_grad_norm",
    )

    def __init__(
        self,
        network: TensorDictModuleBase,
        *,
        gamma: float = 0.99,
        double_dqn: bool = True,
        loss_function: str = "l2",
        lr: LearningRate = DEFAULT_LR,
        betas: tuple[float, float] = BETAS,
        eps: float = EPSILON,
        max_grad_norm: float | None = None,
        tau: float = 0.005,
        batch_size: int = 256,
        compile: bool = True,
    ) -> None:
        loss = DQNLoss(
            network, action_space="categorical", loss_function=loss_function, double_dqn=double_dqn
        )
        loss.make_value_estimator(gamma=gamma)
        phases = [
            replace(p, betas=betas, eps=eps, max_grad_norm=max_grad_norm) for p in loss.phases()
        ]
        super().__init__(
            loss, phases=phases, lr=lr, tau=tau, batch_size=batch_size, compile=compile
        )
