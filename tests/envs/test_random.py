import numpy as np
import torch
from scipy.stats import kstest

from modularl_td3.envs.random import EpisodeRandom
from tests.envs.toys import rows


def seeded(num_envs, seed=0):
    random = EpisodeRandom(num_envs)
    random.seed(seed)
    return random


def test_draws_are_independent_across_calls_episodes_and_seeds():
    everyone, columns = torch.ones(5000, 1, dtype=torch.bool), []
    for random in (seeded(5000, seed=0), seeded(5000, seed=1)):
        for _ in range(3):
            draws = random.next_episode(everyone)
            columns += [draws.uniform(0, 1, size=2), torch.special.ndtr(draws.normal(size=2))]
    columns = torch.cat(columns, -1).numpy()
    assert kstest(columns, "uniform", method="asymp").statistic.max() < 0.03
    assert np.abs(np.corrcoef(columns.T) - np.eye(24)).max() < 0.06


def test_a_rows_episodes_do_not_depend_on_the_other_rows_or_on_torchs_rng():
    alone, crowded = seeded(1), seeded(3)
    rng = torch.get_rng_state()
    for _ in range(3):
        crowded.next_episode(rows(0, 1, 1))
        drawn = crowded.next_episode(rows(1, 0, 1)).normal(2)
        assert torch.equal(drawn[:1], alone.next_episode(rows(1)).normal(2))
    assert torch.equal(torch.get_rng_state(), rng)
