import pytest
import torch
from tensordict import TensorDict

from modularl_td3.errors import RunError
from modularl_td3.training.monitor import Monitor
from tests.launch_count import Launches

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")


@pytest.fixture(params=["eager", "captured"])
def new_monitor(request, monkeypatch):
    if request.param == "captured":
        Launches(monkeypatch)
    return lambda: Monitor(2, ["observation"], torch.device("cpu"))


def batch(reward, done=((0, 0), (0, 0))):
    reward, zeros = torch.tensor(reward).float()[..., None], torch.zeros(2, 2, 1)
    after = {"observation": zeros, "reward": reward, "done": torch.tensor(done).bool()[..., None]}
    return TensorDict(observation=zeros, action=zeros, next=after, batch_size=[2, 2])


def scalars(**values):
    return {name: torch.tensor(float(value)) for name, value in values.items()}


def test_a_row_has_the_means_since_the_last_even_across_a_checkpoint(new_monitor):
    first, second = new_monitor(), new_monitor()
    first.watch_batch(batch([[1, 2], [10, 20]], [[1, 0], [0, 0]]), 4)
    first.watch_metrics(scalars(loss_qvalue=1, loss_actor=5), 4)
    second.load_state_dict(first.state_dict())
    second.watch_batch(batch([[3, 4], [30, 40]], [[0, 0], [1, 0]]), 8)
    second.watch_metrics(scalars(loss_qvalue=2), 8)
    means = {"loss_qvalue": 1.5, "loss_actor": 5}
    assert second.take() == means | {"episodes": 2, "episode_return": (1 + 60) / 2}
    second.watch_metrics(scalars(loss_qvalue=7), 12)
    assert second.take() == {"loss_qvalue": 7, "episodes": 2}


def test_the_first_fault_is_named_long_after_it(new_monitor):
    monitor = new_monitor()
    monitor.watch_batch(batch([[0, 0], [0, 0]]), 4)
    monitor.check()
    for step in 8, 12:
        monitor.watch_batch(batch([[0, 0], [torch.inf, 0]]), step)
        monitor.watch_metrics(scalars(loss_qvalue="nan"), step)
    with pytest.raises(RunError, match="At step 6, the environment's reward is NaN or infinite"):
        monitor.check()


def test_the_critics_loss_is_blamed_before_the_actors(new_monitor):
    monitor = new_monitor()
    for step, loss in (4, 1), (8, "nan"), (12, "nan"), (16, 1):
        monitor.watch_metrics(scalars(loss_actor=loss, loss_qvalue=loss), step)
    with pytest.raises(RunError, match="At step 8, loss_qvalue is NaN"):
        monitor.check()
