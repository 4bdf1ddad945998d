"""RLtools' TD3 with MKL, which must not share a process with PyTorch.

It updates after each step, inside the same call, so only its whole run can be timed.
"""

import gymnasium as gym
from rltools import TD3

from benchmarks.peers import workload
from benchmarks.peers.workload import CHUNK, Job, OnChunk


def train(job: Job, on_chunk: OnChunk) -> None:
    def make_env() -> gym.Env:
        env = gym.make(job.size.env)
        env.reset(seed=0)
        # Its actor's output is within ±1.
        is_unit = (env.action_space.high == 1).all()  # type: ignore[attr-defined]
        return env if is_unit else gym.wrappers.RescaleAction(env, -1.0, 1.0)

    widths, batch = job.size.hidden_sizes, job.size.batch_size
    algorithm = TD3(
        make_env,
        force_blas=True,
        enable_evaluation=False,
        STEP_LIMIT=workload.ENDLESS,
        REPLAY_BUFFER_CAP=workload.BUFFER_SIZE,
        N_WARMUP_STEPS=workload.WARMUP_STEPS,
        GAMMA=workload.GAMMA,
        OPTIMIZER_ALPHA=workload.LR,
        EXPLORATION_NOISE=workload.EXPLORATION_NOISE,
        ACTOR_TRAINING_INTERVAL=workload.POLICY_DELAY,
        **{
            f"{side}_{name}": value
            for side in ("ACTOR", "CRITIC")
            for name, value in {
                "BATCH_SIZE": batch,
                "HIDDEN_DIM": widths[0],
                "NUM_LAYERS": len(widths) + 1,
                "POLYAK": 1 - workload.TAU,
                "TARGET_UPDATE_INTERVAL": workload.POLICY_DELAY,
            }.items()
        },
    )
    state = algorithm.State(0)
    for step in range(1, workload.ENDLESS):
        state.step()
        if step > workload.WARMUP_STEPS and not step % CHUNK:
            on_chunk(state.step)
