import pytest
import torch
from torch.testing import assert_close

from tests.learners.test_python_state import growing_table, lazy_table, log, stateful_learner
from tests.learners.test_td3 import update_alike

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("ignore:.*runs eagerly")]


@pytest.mark.parametrize("kind", [growing_table, lazy_table, log])
def test_a_resumed_learner_keeps_its_bits_with_state_that_was_not_saved(kind):
    going_on, resumed = (stateful_learner([kind], compile=True) for _ in range(2))
    update_alike(going_on, times=5)
    resumed.load_state_dict(going_on.state_dict())
    torch.manual_seed(1)
    update_alike(going_on, resumed, times=4)
    assert_close(resumed.state_dict(), going_on.state_dict(), rtol=0, atol=0)
