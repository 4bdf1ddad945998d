import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, SerialEnv, StepCounter
from torchrl.objectives.value import TD0Estimator

from modularl_td3.errors import InputError
from modularl_td3.replay.nstep import NStep
from tests.device_check import StaysOnDevice
from tests.replay.streams import Stream, as_rows, streams, through_disk


def quiet(envs, length):
    return Stream([[1] * length] * envs, [[""] * length] * envs).whole()


@given(streams(), st.integers(2, 6), st.booleans())
def test_matches_a_python_loop(stream, n_steps, reload):
    nstep, outputs = NStep(n_steps, 0.5), []
    for batch in stream.batches():
        outputs.append(nstep(batch))
        batch.zero_()  # as a collector does, when it reuses its tensors
        if reload:
            state, nstep = through_disk(nstep.state_dict()), NStep(n_steps, 0.5)
            nstep.load_state_dict(state)
    assert sum(out.shape[1] for out in outputs) == max(stream.length - n_steps + 1, 0)

    rows = [row for out in [*outputs, nstep.flush()] for row in as_rows(out.flatten())]
    assert sorted(rows) == sorted(stream.row(*step, n_steps, 0.5) for step in stream.steps())
    assert nstep.flush().shape == (len(stream.rewards), 0)


@pytest.mark.parametrize(
    ("end", "targets"), [("terminated", [2.71, 1.9, 1]), ("truncated", [75.61, 82.9, 91])]
)
def test_targets_of_a_three_step_episode(end, targets):
    rows = NStep(3, 0.9)(Stream([[1] * 5], [["", "", end, "", ""]]).whole())
    critic = TensorDictModule(lambda x: torch.full_like(x, 100), ["observation"], ["state_value"])
    estimate = TD0Estimator(gamma=0.9, value_network=critic).value_estimate(rows)
    assert estimate.flatten().tolist() == pytest.approx(targets)


def test_one_step_holds_nothing_back():
    batch, nstep = quiet(2, 3), NStep(1, 0.9)
    assert as_rows(nstep(batch).reshape(-1)) == as_rows(batch.reshape(-1))
    assert nstep.flush().shape == (2, 0)


def test_a_nan_stays_in_its_episode():
    batch = Stream([[1, float("nan"), 1]], [["terminated", "", ""]]).whole()
    assert NStep(3, 0.9)(batch)["next", "reward"].item() == 1


def test_rewards_and_flags_without_a_last_dimension():
    rows = NStep(2, 0.5)(quiet(2, 3).apply(lambda value: value.squeeze(-1)))
    assert rows["next", "reward"].tolist() == [[1.5, 1.5], [1.5, 1.5]]


@pytest.mark.parametrize("num_envs", [None, 2])
def test_as_a_collectors_postproc(num_envs):
    def collect(postproc):
        def make():
            return GymEnv("Pendulum-v1").append_transform(StepCounter(4))

        env = SerialEnv(num_envs, make) if num_envs else make()
        env.set_seed(0)
        policy = TensorDictModule(lambda x: x[..., :1].clone(), ["observation"], ["action"])
        envs = num_envs or 1
        collector = Collector(
            env,
            policy,
            frames_per_batch=2 * envs,
            total_frames=10 * envs,
            postproc=postproc,
            auto_register_policy_transforms=False,
        )
        batches = list(collector)
        collector.shutdown()
        return torch.cat(batches, dim=-1)

    raw, rows = collect(None), collect(NStep(3, 0.5))
    assert rows["steps_to_next_obs"].flatten().tolist() == [3, 3, 2, 1] * 2 * (num_envs or 1)
    reward = raw["next", "reward"][..., 0]
    expected = reward[..., 1] + reward[..., 2] / 2 + reward[..., 3] / 4
    torch.testing.assert_close(rows["next", "reward"][..., 1, 0], expected)
    assert torch.equal(rows[..., 1]["next", "observation"], raw[..., 3]["next", "observation"])


def test_stays_on_the_device():
    batch, nstep = quiet(2, 5).to("meta"), NStep(3, 0.9)
    with StaysOnDevice():
        shapes = [nstep(batch).shape, nstep(batch).shape, nstep.flush().shape]
    assert shapes == [(2, 3), (2, 5), (2, 2)]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: quiet(3, 4), "3 envs, but the one before had 2"),
        (lambda: quiet(2, 4).exclude("action"), "Only some batches have 'action'"),
        (lambda: quiet(2, 4).exclude(("next", "done")), "no .'next', 'done'."),
        (lambda: quiet(2, 4).set_non_tensor("note", "text"), "'note' is a NonTensor"),
        (lambda: quiet(2, 4)[0, 0], r"batch_size \[\]"),
        (lambda: NStep(2, 0.9)(quiet(2, 4)), "only once"),
    ],
)
def test_refuses_unfit_batches(second, message):
    nstep = NStep(3, 0.9)
    nstep(quiet(2, 4))
    with pytest.raises(InputError, match=message):
        nstep(second())


@pytest.mark.parametrize(("n_steps", "gamma"), [(0, 0.9), (2.5, 0.9), (3, 1.1), (3, float("nan"))])
def test_refuses_bad_settings(n_steps, gamma):
    with pytest.raises(InputError):
        NStep(n_steps, gamma)
