"""TorchRL's TD3, wired and compiled as TorchRL's own TD3 script does it, without its logging.

As it ships, its actor loss runs both critics and uses the first.
"""

from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import compile_with_warmup
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer, TensorSpec
from torchrl.envs import DoubleToFloat, GymEnv, TransformedEnv
from torchrl.modules import MLP, AdditiveGaussianModule, TanhModule, ValueOperator
from torchrl.objectives import SoftUpdate, TD3Loss

from benchmarks.peers import workload
from benchmarks.peers.workload import CHUNK, Job, OnChunk, Size

# The compiler's mode in TorchRL's script. On a GPU it replays CUDA graphs.
COMPILE_MODE = "reduce-overhead"


def make_networks(
    size: Size, spec: TensorSpec, device: str
) -> tuple[TensorDictSequential, ValueOperator]:
    def mlp(inputs: int, outputs: int) -> MLP:
        cells = list(size.hidden_sizes)
        return MLP(inputs, outputs, num_cells=cells, activation_class=torch.nn.ReLU, device=device)

    actor = TensorDictSequential(
        TensorDictModule(mlp(size.observations, size.actions), ["observation"], ["action"]),
        TanhModule(["action"], spec=spec),
    )
    return actor, ValueOperator(mlp(size.observations + size.actions, 1), ["observation", "action"])


def make_update(loss: TD3Loss, job: Job) -> Callable[[TensorDictBase, bool], None]:
    # The compiler fuses the plain Adam by itself.
    fused = None if job.contender.compiles else True
    actor_adam, critic_adam = (
        torch.optim.Adam(list(params.flatten_keys().values()), lr=workload.LR, fused=fused)
        for params in (loss.actor_network_params, loss.qvalue_network_params)
    )
    targets = SoftUpdate(loss, tau=workload.TAU)

    def update(batch: TensorDictBase, actor_is_due: bool) -> None:
        loss.value_loss(batch)[0].backward()
        critic_adam.step()
        critic_adam.zero_grad()
        if actor_is_due:
            loss.actor_loss(batch)[0].backward()
            actor_adam.step()
            actor_adam.zero_grad()
            targets.step()

    return compile_with_warmup(update, mode=COMPILE_MODE) if job.contender.compiles else update


def train(job: Job, on_chunk: OnChunk) -> None:
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    size, compiles = job.size, job.contender.compiles
    env = TransformedEnv(GymEnv(size.env), DoubleToFloat())
    env.set_seed(0)
    spec = env.action_spec.to(job.device)
    actor, critic = make_networks(size, spec, job.device)
    loss = TD3Loss(actor, critic, action_spec=spec, loss_function="l2")
    loss.make_value_estimator(gamma=workload.GAMMA)
    update = make_update(loss, job)

    noise = AdditiveGaussianModule(
        spec, sigma_init=1.0, sigma_end=1.0, std=workload.EXPLORATION_NOISE, device=job.device
    )
    collector = Collector(
        env,
        TensorDictSequential(actor, noise),
        frames_per_batch=CHUNK,
        init_random_frames=workload.WARMUP_STEPS,
        policy_device=job.device,
        compile_policy={"mode": COMPILE_MODE} if compiles else False,
        track_traj_ids=False,
        auto_register_policy_transforms=False,
    )
    replay_buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(workload.BUFFER_SIZE, device=job.device),
        batch_size=size.batch_size,
    )

    def learn() -> None:
        for count in range(1, CHUNK + 1):
            torch.compiler.cudagraph_mark_step_begin()
            update(replay_buffer.sample(), count % workload.POLICY_DELAY == 0)

    for chunks, steps in enumerate(collector, start=1):
        replay_buffer.extend(steps)
        if chunks * CHUNK > workload.WARMUP_STEPS:
            learn()
            collector.update_policy_weights_()
            on_chunk(learn)
