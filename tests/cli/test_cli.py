import json
import sys

import pytest
import torch
from tensordict import TensorDict

from modularl_td3 import load_policy
from modularl_td3.cli.parser import parse
from modularl_td3.storage.settings_file import read_settings
from tests.recipes.runs import assert_same_run, python

OLD_TORCH = "TorchRL support for torch<"  # its own warning
TRAIN = (
    "train Pendulum-v1 --steps 1e2 --hidden-sizes 8 8 --warmup_steps 50 --updates-per-step 0.1 "
    "--no-compile --eval-episodes 2"
)
LIGHT = "tests.recipes.without_torch:Light"


@pytest.mark.parametrize(
    "line",
    [
        *("--help", "train --help", "train X --gamma 2", "eval nowhere"),
        "sweep X --seeds 0 --grid gamma=2",
        *(f"train --recipe {LIGHT} --help", f"train X --recipe {LIGHT} --weight 2"),
    ],
)
def test_help_and_refusals_come_without_torch(line):
    done = python("-X", "importtime", "-m", "modularl_td3", *line.split())
    assert done.returncode == (0 if "help" in line else 2)
    assert " argparse\n" in done.stderr
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize("flag", [f"--recipe {LIGHT}", f"--recipe={LIGHT}", "--config mine.toml"])
def test_the_help_shows_an_own_recipes_settings(flag, command, tmp_path, capsys):
    (tmp_path / "mine.toml").write_text(f'recipe = "{LIGHT}"')
    with pytest.raises(SystemExit):
        command(f"train {flag} --help")
    text = " ".join(capsys.readouterr().out.split())
    assert "Light: --weight X 100% of the actor's loss is scaled by it [0.5]" in text


def test_a_table_and_lists_are_read_from_flags():
    line = "train X --env-kwargs g=5.0 n=3 on=true name=a,b size=(1,2) --env-kwargs limit=None"
    flags = parse([*line.split(), "--actor-keys", "a,b.c", "--adam-betas", "0", ".9"])
    table = {"g": 5.0, "n": 3, "on": True, "name": "a,b", "size": (1, 2), "limit": None}
    assert repr(flags["env_kwargs"]) == repr(table)
    assert (flags["actor_keys"], flags["adam_betas"]) == (["a", "b.c"], [0, 0.9])


def test_env_kwargs_from_flags_join_those_of_a_file_and_the_preset_stays(command, tmp_path):
    (tmp_path / "plant.toml").write_text("[env_kwargs]\ng = 1.0\nmax_episode_steps = 9")
    command(f"{TRAIN} --config plant.toml --env-kwargs g=2.5 --out run")
    saved = read_settings("run/settings.toml")
    assert (saved["env_kwargs"], saved["gamma"]) == ({"g": 2.5, "max_episode_steps": 9}, 0.98)


def test_a_normal_run_prints_only_its_own_lines(tmp_path):
    done = python("-m", "modularl_td3", *TRAIN.split(), "--out", tmp_path)
    starts = [line.split()[0] for line in done.stderr.splitlines() if OLD_TORCH not in line]
    assert list(dict.fromkeys(starts)) == ["Preset", "Training", "step", "The"], done.stderr
    assert (done.returncode, done.stdout) == (0, "")


def test_train_resume_eval_export_and_report(command, tmp_path):
    command(TRAIN)
    run = "runs/Pendulum-v1-td3-seed0"
    assert "1,000/1,000" in command(f"resume {run} --steps 1,000").err

    scores = json.loads(command(f"eval {run} --episodes 3 --json").out)
    assert len(scores["returns"]) == 3
    assert scores["mean_return"] == pytest.approx(sum(scores["returns"]) / 3)

    command(f"export {run}/policy.td3 lone.pt2")
    command(f"export {run} policy.pt2")
    observation = torch.randn(5, 3)
    expected = load_policy(run)(TensorDict(observation=observation, batch_size=[5]))["action"]
    torch.testing.assert_close(torch.export.load("policy.pt2").module()(observation), expected)

    assert "Pendulum-v1" in command("report runs --out curves.png").out
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_saved_settings_reproduce_the_run_and_flags_override_them(command, tmp_path):
    command(f"{TRAIN} --out first --seed 3")
    command("train --config first/settings.toml --out again")
    assert_same_run(tmp_path / "again", tmp_path / "first")
    command("train --config first/settings.toml --out other --gamma 0.5")
    expected = read_settings("first/settings.toml") | {"gamma": 0.5}
    assert read_settings("other/settings.toml") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "No environment is given"),
        ("train Pendulum-v1 --batchsize 3", "Did you mean '--batch-size'"),
        ("train Pendulum-v1 --lr -1e-3", "lr is -0.001, but must be"),
        ("train Pendulum-v1 --steps many", "steps is 'many', but must be a whole number"),
        ("train Pendulum-v1 --epochs 3", "only to ppo-transformer"),
        ("train Pendulum-v1 --config none.toml", "cannot be read"),
        ("train Hopper-v5 --backend batched", "Install the 'warp' extra"),
        ("train Pendulum-v1 --learning-rate 1", "Did you mean '--lr'"),
        ("train --hidden-sizes 8 8 Pendulum-v1", "put Pendulum-v1 first"),
        ("train Pendulum-v1 --normalize true", "A switch takes no value"),
        ("train --env-kwargs g=1 Pendulum-v1", "put Pendulum-v1 first"),
        ("train Pendulum-v1 --env-kwargs g 1", "takes words such as g=9.81"),
        ("train Pendulum-v1 --env-kwargs g=1,m=2", "with a space"),
        ("train Pendulum-v1 --env-kwargs g=1 g=2", "gives g twice"),
        ("train Pendulum-v1 --env-kwargs gravity=1", "env_kwargs has 'gravity'"),
        ("train Pendulum-v1 --recipe nowhere:Mine", "cannot be imported"),
        ("train Pendulum-v1 --actor nowhere:actor", "cannot be imported"),
        ("train Pendulum-v1 --adam-betas 0.9", "a list of 2"),
        ("train Pendulum-v1 --adam-betas 0.9 1", "below 1"),
        ("resume nowhere --no-compile", "from its settings.toml"),
        ("resume nowhere", "is not a run"),
        ("fly", "invalid choice"),
    ],
)
def test_bad_input_gets_one_short_message(line, message, command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco_warp", None)
    last = command(line, exits=2).err.splitlines()[-1]
    assert last.startswith("Error: ")
    assert message in last
    assert not any(tmp_path.iterdir())
