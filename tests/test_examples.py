"""The examples of variants: their equations by hand, and that they compile and learn."""

import re
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import modularl_td3 as td3
from examples import cost_limit, matd3, recurrent_td3, resets, tqc
from examples.redq import REDQLoss
from examples.smooth_actions import SmoothLoss
from modularl_td3.storage.metrics_file import read_metrics
from tests.objectives.parts import Constant, make_loss, outcomes, with_targets
from tests.recipes.runs import ROOT, TINY_REPLAY
from tests.reference_td3 import Actor, wrap

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|uncompiled|No phase)")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_uses_no_private_name(path):
    source = path.read_text()
    assert not re.findall(r"\._[a-z]\w*|from modularl_td3\.\S+", source)
    assert set(re.findall(r"\btd3\.(\w+)", source)) <= set(td3.__all__)


def test_redq_takes_the_lower_of_a_random_pair_and_maximises_the_mean():
    loss = make_loss([Constant(value) for value in (1, 2, 6)], kind=REDQLoss)
    batch = outcomes([0], [False])
    found = [loss.value_loss(batch)[1]["next_state_value"].item() for _ in range(150)]
    assert set(found) == {1, 2}
    assert found.count(1) / 150 == pytest.approx(2 / 3, abs=0.1)
    assert loss.actor_loss(batch)[0] == -3


def test_the_smoothness_penalty_is_the_squared_jump():
    loss, batch = make_loss([Constant(1)], nn.Identity(), SmoothLoss), outcomes([0], [False])
    batch["observation"], batch["next", "observation"] = torch.tensor([[[0.0, 1]], [[3, 5]]])
    value, about = loss.actor_loss(batch)
    assert (about["action_jump"], value) == (25, 0.5 * 25 - 1)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "settings",
    [{"loss": partial(REDQLoss, subset=3), "num_critics": 5}, {"loss": SmoothLoss}],
    ids=["redq", "smooth"],
)
def test_a_variant_trains_compiled_as_it_does_eagerly(settings, tmp_path):
    settings = TINY_REPLAY | settings | {"steps": 80}
    runs = [
        td3.train("Pendulum-v1", **settings | {"compile": c}, out=tmp_path / str(c))
        for c in (False, True)
    ]
    torch.testing.assert_close(*(run.learner.state_dict() for run in runs), atol=1e-5, rtol=1e-3)
    columns = read_metrics(runs[1].path / "metrics.csv")
    assert ("action_jump" in columns) == (settings["loss"] is SmoothLoss)


@pytest.mark.compiles
def test_the_recurrent_example_runs_compiled(monkeypatch):
    learners, build = [], td3.TD3Learner
    monkeypatch.setattr(
        td3, "TD3Learner", lambda *a, **k: learners.append(build(*a, **k)) or learners[0]
    )
    recurrent_td3.main(steps=1100)
    assert learners[0].critic_updates == 100


def test_tqc_drops_the_highest_quantiles_and_weighs_each_error_by_its_level():
    actor = TensorDictModule(
        lambda x: (x[:, :2], x[:, 0] * 0 - 1), ["observation"], ["action", "action_log_prob"]
    )
    actor.unused = nn.Linear(1, 1)
    critics = wrap(Actor(), [Constant(0, 4), Constant(2, 9)])[1]
    loss = with_targets(tqc.TQCLoss(actor, critics, bounds=(-9, 9), gamma=0.5))
    value, about = loss.value_loss(outcomes([1], [False]))
    # 0 and 2 are kept, and the entropy adds 1: the targets are 1.5 and 2.5.
    assert about["target_value"] == 2
    first = 0.25 * (1 + 2) + 0.25 * (2 + 1)
    second = (0.75 * 0.125 + 0.25 * 0.125) + 0.25 * (7 + 6)
    assert value == (first + second) / 4


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("example", "settings"),
    [
        (tqc, {"steps": 1100}),
        (resets, {"steps": 700, "reset_every": 600}),
        (matd3, {"steps": 1100}),
    ],
    ids=["tqc", "resets", "matd3"],
)
def test_an_example_compiles_each_update_once(example, settings, traces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.main(**settings)
    # A multi-agent network rearranges its template's weights in its first call.
    assert (traces.count("critic update"), traces.count("actor update")) == (
        1 + (example is matd3),
        1,
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(
    ("example", "least"),
    # Agents that stand still get about -15.
    [(tqc, -250), (resets, -250), (matd3, -3)],
    ids=["tqc", "resets", "matd3"],
)
def test_an_example_learns(example, least, seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    print(f"{example.__name__}, seed {seed}: {(score := example.main(seed=seed)):.1f}")
    assert score > least


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_recurrent_example_solves_pendulum_without_its_velocity(seed):
    print(f"recurrent, seed {seed}: {(score := recurrent_td3.main(seed=seed)):.1f}")
    assert score > -300


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"loss": REDQLoss, "num_critics": 10, "updates_per_step": 4, "steps": 6000},
        {"loss": SmoothLoss},
    ],
    ids=["redq", "smooth"],
)
def test_a_variant_learns_pendulum(settings, tmp_path):
    assert (
        td3.train("Pendulum-v1", **settings, out=tmp_path, eval_every=0).evaluate(50).mean() > -250
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_cost_ends_at_its_limit(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    print(f"cost_limit, seed {seed}: {(fuel := cost_limit.main(seed=seed)):.3f}")
    assert fuel == pytest.approx(0.25, abs=0.05)  # without the limit it would be 1
