"""The C header, built as a user would build it."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from modularl_td3 import Architecture, InputError, load_policy
from modularl_td3.modules.entries import Entry
from modularl_td3.policies.export import export
from modularl_td3.policies.loading import KINDS, save_policy

pytestmark = pytest.mark.compiles

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O2"]
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
MAIN = """
#include <stdio.h>
#include "brake.h"
int main(void) {
  float seen[BRAKE_OBSERVATION_SIZE], action[BRAKE_ACTION_SIZE];
  for (int step = 0; fread(seen, sizeof seen, 1, stdin); step++) {
    if (step == 7) brake_reset();
    brake_act(seen, action);
    fwrite(action, sizeof action, 1, stdout);
  }
  return 0;
}
"""
VECTOR, LOW, HIGH = (Entry("observation", (3,)),), (-0.1, 2), (0.3, 5)
CASES = {
    "batch norm": {"normalize": True, "batch_norm": True, "dense": True},
    "history": {"history": 3, "history_size": 8, "history_layers": 2, "activation": "gelu"},
    "gru": {"recurrent": "gru", "recurrent_size": 5, "layer_norm": True, "activation": "elu"},
    "lstm": {"recurrent": "lstm", "recurrent_size": 5, "activation": "silu"},
    "td7": {"kind": "td7_actor"},
    "discrete": {"kind": "q_network", "num_actions": 4},
    "camera": {"observations": (Entry("observation", (16, 16, 1), "uint8"),), "frame_stack": 2},
}


def saved(folder, kind="actor", **options):
    actor, options = KINDS.get(kind, kind), {"observations": VECTOR} | options
    if "num_actions" not in options:
        options |= {"action_shape": (2,), "action_low": LOW, "action_high": HIGH}
    architecture = Architecture(hidden_sizes=(8, 8), encoder_channels=4, **options)
    network = actor(architecture)
    for name, tensor in network.state_dict().items():
        if name.endswith(("mean", "variance", "var")):
            tensor.uniform_(0.5, 2)
    save_policy(folder / "policy.td3", actor, architecture, network)
    return folder / "policy.td3", architecture.observations[0]


def built(folder):
    (folder / "main.c").write_text(MAIN)
    subprocess.run(["gcc", *STRICT, "main.c", "-lm"], cwd=folder, check=True)

    def act(steps):
        data = np.float32(steps).tobytes()
        done = subprocess.run(folder / "a.out", input=data, capture_output=True, check=True)
        return np.frombuffer(done.stdout, np.float32).reshape(len(steps), -1)

    return act


@pytest.mark.parametrize("case", CASES)
def test_it_acts_as_the_policy_does_and_within_the_bounds(case, tmp_path):
    file, entry = saved(tmp_path, **CASES[case])
    export(file, tmp_path / "brake.h")
    act, policy, random = built(tmp_path), load_policy(file), np.random.default_rng(0)
    steps = random.normal(100 * (case == "camera"), 3, (12, *entry.shape)).astype(entry.dtype)
    expected = []
    for step, seen in enumerate(steps):
        policy.reset([step == 7])
        expected.append(policy.predict(seen[None]).reshape(-1))
    np.testing.assert_allclose(act(steps), expected, atol=1e-4, rtol=0)

    skipped = np.insert(np.float32(steps[:6]), 3, np.nan, axis=0)
    np.testing.assert_array_equal(np.delete(act(skipped), 3, 0), act(steps[:6]))
    wild = act(random.choice([np.nan, np.inf, -3e38, 3e38, 1e20, 0, 1], (300, *entry.shape)))
    low, high = (0, 3) if case == "discrete" else np.float32([LOW, HIGH])
    assert ((low <= wild) & (wild <= high)).all()


@pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs gcc-arm-none-eabi")
@pytest.mark.parametrize("case", ["history", "lstm"])
def test_a_cortex_m4_needs_no_heap_and_no_doubles(case, tmp_path):
    export(saved(tmp_path, **CASES[case])[0], tmp_path / "brake.h")
    source = '#include "brake.h"\nvoid tick(const float *x, float *y) { brake_act(x, y); }\n'
    (tmp_path / "tick.c").write_text(source)
    subprocess.run(
        ["arm-none-eabi-gcc", *STRICT, *CORTEX_M4, "-c", "tick.c"], cwd=tmp_path, check=True
    )
    needed = subprocess.check_output(["arm-none-eabi-nm", "-uj", tmp_path / "tick.o"], text=True)
    allowed = {"tanhf", "expf", "erff", "sqrtf", "asinhf", "memcpy", "memmove", "memset"}
    assert "tanhf" in needed and set(needed.split()) <= allowed


def test_names_stay_text(tmp_path):
    name = '*/ #error "/*??/\n%s {τ}\\'
    export(saved(tmp_path, observations=(Entry(name, (3,)),))[0], tmp_path / "2 int-é.h")
    text = (tmp_path / "2 int-é.h").read_text("ascii")
    assert "void policy_2_int_act(" in text and text.count("#include") == 1
    subprocess.run(
        ["gcc", *STRICT, "-fsyntax-only", "-x", "c", "-"], input=text.encode(), check=True
    )


class Sorted(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.sort().values)


def sorting(architecture):
    return TensorDictModule(Sorted(3, 2), ["observation"], ["action"])


def test_what_has_no_c_is_named_and_nothing_is_written(tmp_path):
    with pytest.raises(InputError, match="cannot be written as C: it uses sort"):
        export(saved(tmp_path, sorting)[0], tmp_path / "brake.h", actor=sorting)
    assert not (tmp_path / "brake.h").exists()


def test_a_header_that_acts_otherwise_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("modularl_td3.capture.cpu.c99._literal", lambda value: "1")
    with pytest.raises(InputError, match="off by"):
        export(saved(tmp_path)[0], tmp_path / "brake.h")


@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
@pytest.mark.parametrize("case", ["batch norm", "history", "lstm"])
def test_the_compiled_predict_follows_the_weights_and_survives_a_copy(case, tmp_path, traces):
    file, _ = saved(tmp_path, **CASES[case])
    policy, batched = load_policy(file), load_policy(file)
    for step, seen in enumerate(np.random.default_rng(0).normal(size=(9, 3))):
        if step == 3:
            assert traces
            for one in policy, batched:
                list(one.parameters())[-1].data.add_(0.5)
        if step == 6:
            torch.save(policy, tmp_path / "copy.pt")
            policy = torch.load(tmp_path / "copy.pt", weights_only=False)
        np.testing.assert_allclose(policy.predict(seen), batched.predict(seen[None])[0], atol=1e-5)
