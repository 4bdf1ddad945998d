import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from modularl_td3 import InputError, load_policy, make_env, train
from modularl_td3.policies.discrete import offsets_of
from modularl_td3.policies.export import export

ANSWERS = {1: 0, 2: -1, 3: 1}


class Quiz(gym.Env):
    """Asks 1, 2 or 3, and pays for the answer to it."""

    observation_space = spaces.Discrete(3, start=1)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.question = int(self.np_random.integers(1, 4))
        return self.question, {}

    def step(self, action):
        return self.question, float(action == ANSWERS[self.question]), True, False, {}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    small = {"hidden_sizes": (16,), "batch_size": 32, "lr": 0.02, "warmup_steps": 100}
    out = tmp_path_factory.mktemp("quiz")
    return train(Quiz, recipe="dqn", steps=400, eval_every=0, compile=False, out=out, **small)


def test_predict_counts_from_the_spaces_starts(run):
    for policy in (run.policy, load_policy(run.path)):
        assert {question: policy.predict(question) for question in ANSWERS} == ANSWERS
        assert policy.predict(np.eye(3)).tolist() == [0, -1, 1]
        with pytest.raises(InputError):
            policy.predict(0)


def test_an_export_gives_indices_and_says_where_they_start(run, tmp_path):
    export(run.path, tmp_path / "policy.pt2")
    extra = {"description.json": ""}
    exported = torch.export.load(tmp_path / "policy.pt2", extra_files=extra).module()
    assert exported(torch.eye(3)).tolist() == [1, 0, 2]
    description = json.loads(extra["description.json"])
    assert [description[end][0]["start"] for end in ("inputs", "outputs")] == [1, -1]


def test_the_starts_are_found_in_a_vector_env_and_at_any_depth():
    nested = spaces.Dict(card=spaces.Dict(question=Quiz.observation_space), page=spaces.Discrete(2))

    def on_a_card(question):
        return {"card": {"question": question}, "page": 0}

    def build():
        envs = gym.vector.SyncVectorEnv([Quiz, Quiz])
        return gym.wrappers.vector.VectorizeTransformObservation(
            envs, gym.wrappers.TransformObservation, func=on_a_card, observation_space=nested
        )

    assert offsets_of(make_env(build)) == {"card.question": 1, "action": -1}
