import json

import numpy as np
import pytest
import torch

from modularl_td3 import train
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry
from modularl_td3.policies.description import describe
from modularl_td3.policies.export import export
from modularl_td3.policies.loading import KINDS, load_policy, save_policy
from modularl_td3.storage.settings_file import write_settings

CAMERA = Architecture(
    observations=(
        Entry(("head", "camera"), (16, 16, 3), "uint8"),
        Entry("joints", (2,)),
        Entry("privileged", (5,)),
    ),
    actor_keys=("head", "joints"),
    action_shape=(2,),
    action_low=(-2, 0),
    action_high=(2, 0.5),
    hidden_sizes=(8,),
    encoder_channels=4,
    history=2,
)
FRAMES = {"shape": ["batch", 2, 16, 16, 3], "dtype": "uint8"}
WINDOW = {"shape": ["batch", 2, 3], "dtype": "float32"}
PAIR = {"shape": ["batch", 2], "dtype": "float32"}
DESCRIPTION = {
    "inputs": [
        {"name": "head.camera", "shape": ["batch", 16, 16, 3], "dtype": "uint8"},
        {"name": "joints", **PAIR},
        {"name": "history", **WINDOW, "initial": 0},
        {"name": "head_camera_frames", **FRAMES, "initial": 0},
    ],
    "outputs": [
        {"name": "action", **PAIR, "low": [-2, 0], "high": [2, 0.5]},
        {"name": "next_history", **WINDOW, "feeds": "history"},
        {"name": "next_head_camera_frames", **FRAMES, "feeds": "head_camera_frames"},
    ],
    "history": 2,
    "env": "rig:Arm-v0",
    "env_kwargs": {"mass": 1.5},
}


def open_pt2(file):
    extra = {"description.json": ""}
    module = torch.export.load(file, extra_files=extra).module()
    return extra, lambda feed: [each.numpy() for each in module(*map(torch.tensor, feed.values()))]


def open_onnx(file):
    session = pytest.importorskip("onnxruntime").InferenceSession(file.read_bytes())
    for found, end in [(session.get_inputs(), "inputs"), (session.get_outputs(), "outputs")]:
        stated = [(each["name"], each["shape"]) for each in DESCRIPTION[end]]
        assert [(each.name, each.shape) for each in found] == stated
    return session.get_modelmeta().custom_metadata_map, lambda feed: session.run(None, feed)


@pytest.mark.parametrize(("name", "opened"), [("a.pt2", open_pt2), ("a.onnx", open_onnx)])
def test_a_file_says_all_that_is_needed_to_run_it(tmp_path, name, opened):
    save_policy(tmp_path / "policy.td3", KINDS["actor"], CAMERA, KINDS["actor"](CAMERA))
    write_settings(tmp_path / "settings.toml", {"env": "rig:Arm-v0", "env_kwargs": {"mass": 1.5}})
    export(tmp_path, tmp_path / name)
    metadata, run = opened(tmp_path / name)
    description = json.loads(metadata["description.json"])
    assert description == DESCRIPTION

    policy, random = load_policy(tmp_path), np.random.default_rng(0)
    inputs = description["inputs"]
    feed = {each["name"]: np.zeros((3, *each["shape"][1:]), each["dtype"]) for each in inputs}
    for _ in range(3):
        observed = {
            name: random.uniform(0, 255 if "camera" in name else 1, feed[name].shape)
            for name in (each["name"] for each in inputs if "initial" not in each)
        }
        observed = {name: values.astype(feed[name].dtype) for name, values in observed.items()}
        action, *windows = run(feed | observed)
        np.testing.assert_allclose(action, policy.predict(observed), atol=1e-4)
        feed.update(
            zip((each["feeds"] for each in description["outputs"][1:]), windows, strict=True)
        )


def test_a_discrete_action_and_a_policy_outside_its_run(tmp_path):
    architecture = Architecture(observations=(Entry("observation", (4,)),), num_actions=3)
    write_settings(tmp_path / "settings.toml", {"env": "CartPole-v1"})
    assert describe(architecture, (), tmp_path / "best-policy.td3", {})["env"] == "CartPole-v1"
    description = describe(architecture, (), tmp_path / "copied.td3", {})
    assert description["env"] is None
    assert description["outputs"] == [
        {"name": "action", "shape": ["batch"], "dtype": "int64", "low": 0, "high": 2}
    ]


def test_a_policy_from_a_log_names_the_columns_in_their_order(tmp_path):
    rows = [f"{row // 5},{row % 3},{row % 4},{row % 2},1" for row in range(20)]
    (tmp_path / "log.csv").write_text("\n".join(["episode,angle,speed,torque,reward", *rows]))
    columns = {"observation": ["speed", "angle"], "action": "torque"}
    log = {"dataset": tmp_path / "log.csv", "dataset_columns": columns}
    run = train(None, recipe="td3-bc", steps=1, compile=False, out=tmp_path / "run", **log)
    export(run.path, tmp_path / "a.pt2")
    metadata, _ = open_pt2(tmp_path / "a.pt2")
    assert json.loads(metadata["description.json"])["dataset_columns"] == columns
