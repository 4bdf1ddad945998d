"""The wiring of DQN."""

from modularl_td3.learners.dqn import DQNLearner
from modularl_td3.modules.exploration import EpsilonGreedy
from modularl_td3.modules.networks import make_q_network
from modularl_td3.recipes.catalog import DQN
from modularl_td3.recipes.parts import Task, learning_rate, make_memories
from modularl_td3.training.algorithms import OffPolicy


def build(settings: DQN, task: Task) -> OffPolicy:
    memories = make_memories(settings, task)
    network = make_q_network(task.architecture).to(task.device)
    learner = DQNLearner(
        network,
        gamma=settings.gamma,
        double_dqn=settings.double_dqn,
        loss_function="smooth_l1" if settings.replay == "lap" else "l2",
        lr=learning_rate(settings),
        max_grad_norm=settings.max_grad_norm,
        tau=settings.tau,
        batch_size=settings.batch_size,
        compile=settings.compile,
    )
    noise = EpsilonGreedy(
        task.action_spec,
        epsilon=settings.epsilon,
        final_epsilon=settings.final_epsilon,
        decay_steps=settings.epsilon_decay_steps,
    )
    return OffPolicy(
        make_q_network,
        task.architecture,
        network,
        learner,
        memories,
        noise=noise,
        action_spec=task.action_spec,
        warmup_steps=settings.warmup_steps or 0,
    )
