"""Stores a release's runs and states, with what each goes on to do.

python -m tests.compatibility.store tests/stored_runs/v3
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import modularl_td3 as td3
from tests.compatibility import stored_parts as parts
from tests.launch.logs import TINY_OFFLINE, write_log
from tests.recipes.runs import CASES, TINY_REPLAY

ENVS = "tests.compatibility.stored_envs"
PENDULUM = TINY_REPLAY | {"env": "Pendulum-v1"}
SWEEP = PENDULUM | {"seeds": [0], "grid": {"tau": [0.005, 0.02]}, "jobs": 1}


def first_actions(run, env):
    rollout = td3.make_env(env, seed=0).rollout(4, td3.load_policy(run))
    return rollout["action"].flatten().tolist()


def last_weights(policy):
    return torch.cat([weight.flatten() for weight in policy.parameters()])[-9:].tolist()


def store_runs(folder, scratch):
    log = write_log(scratch / "log.npz")
    earlier = td3.train(**PENDULUM, steps=40, out=scratch / "earlier").path
    offline = TINY_OFFLINE | {"frames_per_batch": 20, "log_every": 20, "eval_every": 0}
    cases = {name: case | {"recipe": name} for name, case in CASES.items()} | {
        "offline": offline | {"env": "Pendulum-v1", "recipe": "td3-bc", "dataset": log},
        "images": TINY_REPLAY
        | {"env": f"{ENVS}:Stripe()", "buffer_size": 30, "encoder_channels": 2, "n_steps": 2},
        "goals": TINY_REPLAY | {"env": f"{ENVS}:Reach()", "hindsight": 2},
        "warm-start": PENDULUM | {"init_from": earlier, "dataset": log},
        "workers": PENDULUM | {"workers": 2, "num_envs": 2, "exploration": "ou"},
    }
    for name, settings in cases.items():
        run = td3.train(**settings | {"steps": 60}, out=folder / name).path
        later = td3.resume(shutil.copytree(run, scratch / name), steps=80)
        actions = first_actions(run, settings["env"])
        record(run, {"actions": actions, "last_weights_at_80": last_weights(later.policy)})


def store_sweep(folder, scratch):
    td3.sweep(**SWEEP, steps=60, out=folder)
    runs = td3.sweep(**SWEEP, steps=80, out=shutil.copytree(folder, scratch / "sweep"))
    record(folder, {run.parent.name: last_weights(td3.load_policy(run)) for run in runs})


def store_parts(folder):
    folder.mkdir()
    recorded = {}
    for name, build in parts.LEARNERS.items():
        learner = build()
        parts.go_on(learner, seed=1)
        if name == "frozen-and-pruned":
            td3.ActorPruner(learner).prune(0.3)
        torch.save(learner.state_dict(), folder / f"{name}.pt")
        recorded[name] = parts.go_on(learner, seed=2)
    for name, noise in parts.NOISES.items():
        collector = parts.make_collector(noise)
        parts.collector_goes_on(collector, seed=1)
        torch.save(collector.state_dict(), folder / f"{name}.pt")
        recorded[name] = parts.collector_goes_on(collector, seed=2)

    agent = parts.make_agent()
    parts.agent_goes_on(agent, seed=1)
    agent.save(folder / "agent.pt")
    agent = parts.make_agent()  # the file leaves out the replay buffer
    agent.load(folder / "agent.pt")
    record(folder, recorded | {"agent": parts.agent_goes_on(agent, seed=2)})


def record(folder, values):
    (folder / "recorded.json").write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    (version := Path(sys.argv[1])).mkdir()  # fails on a stored one, which must never change
    torch.manual_seed(0)
    store_parts(version / "parts")
    with tempfile.TemporaryDirectory() as temporary:
        store_runs(version, Path(temporary))
        store_sweep(version / "sweep", Path(temporary))
