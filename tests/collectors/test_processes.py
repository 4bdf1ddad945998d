import os
import threading
from dataclasses import replace
from functools import partial

import gymnasium as gym
import psutil
import pytest
import torch
from tensordict.nn import TensorDictSequential

from modularl_td3.collectors.pool import WorkerPool
from modularl_td3.collectors.processes import WorkerCollector
from modularl_td3.collectors.serving import Worker
from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError, RunError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.exploration import EpisodeNoise, GaussianNoise, OUNoise, RandomWarmup
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.modules.networks import make_actor
from modularl_td3.storage.tensor_file import read_tree, write_tree
from tests.collectors import worker_checks as checks
from tests.collectors.worker_checks import SPEC, Probe, constant_policy, noisy_policy

pytestmark = pytest.mark.processes

SIZES = {"workers": 2, "envs_per_worker": 2, "frames_per_batch": 12, "seed": 0, "compile": False}


class InProcess(WorkerPool):
    """Real workers without the seconds that a process takes to start. Each has its own RNG."""

    def _start(self):
        threads = torch.get_num_threads()
        self.members = [Worker(worker_idx=index) for index in range(self.workers)]
        self.generators = [torch.get_rng_state()] * self.workers
        torch.set_num_threads(threads)

    def _exchange(self, requests):
        replies = []
        for index, request in enumerate(requests):
            torch.set_rng_state(self.generators[index])
            replies.append(self.members[index].serve(request))
            self.generators[index] = torch.get_rng_state()
        return replies

    def _stop(self):
        pass


def pool(env="Pendulum-v1", policy=None, **options):
    return InProcess(env, noisy_policy() if policy is None else policy, **SIZES | options)


def stateful_policy():
    architecture = Architecture.from_env(
        make_env("Pendulum-v1"), history=4, normalize=True, hidden_sizes=(8,), history_size=8
    )
    return TensorDictSequential(
        HistoryWindow(architecture),
        make_actor(architecture),
        OUNoise(SPEC, final_sigma=0.01, decay_steps=100),
        EpisodeNoise(SPEC),
        RandomWarmup(SPEC, steps=12),
    )


def test_processes_act_and_a_dead_one_is_named(tmp_path):
    threads = torch.get_num_threads()
    collector = WorkerCollector(lambda: Probe(tmp_path), noisy_policy(), **SIZES)
    try:
        ids = checks.check_two_workers_act(collector)
        processes = [psutil.Process(worker) for worker in ids]
        checks.check_death_behind_a_hanging_worker(collector, ids, tmp_path)
    finally:
        collector.shutdown()
    assert not any(map(checks.is_alive, processes))
    assert torch.get_num_threads() == threads


def test_workers_survive_ctrl_c_but_not_the_learner(tmp_path):
    checks.check_ctrl_c_and_a_killed_learner(WorkerCollector, tmp_path)


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    text = (
        "import torch\n"
        "from modularl_td3.collectors.processes import WorkerCollector\n"
        "WorkerCollector('Pendulum-v1', torch.nn.Identity(), workers=1, frames_per_batch=1)\n"
    )
    with checks.running_script(tmp_path, text) as script:
        output, _ = script.communicate(timeout=checks.PATIENCE)
    assert output.count("Traceback") == 1
    assert 'if __name__ == "__main__"' in output.splitlines()[-1]


def test_workers_do_without_what_windows_lacks(tmp_path):
    text = (
        "import os, signal, time\n"
        "del os.setpgid, os.killpg, signal.pthread_sigmask\n"  # in the worker too, which imports it
        "from modularl_td3.collectors.processes import WorkerCollector\n"
        "from tests.collectors.worker_checks import noisy_policy\n"
        "if __name__ == '__main__':\n"
        "    options = dict(workers=1, frames_per_batch=3, compile=False)\n"
        "    pool = WorkerCollector('Pendulum-v1', noisy_policy(), **options)\n"
        "    print('collected', pool.collect().numel(), flush=True)\n"
        "    time.sleep(600)\n"
    )
    with checks.running_script(tmp_path, text) as script:
        assert "collected 3\n" in iter(script.stdout.readline, "")
        children = psutil.Process(script.pid).children()
        script.kill()
        script.communicate(timeout=checks.PATIENCE)  # until the worker has let go of the pipe
    assert children and not any(map(checks.is_alive, psutil.wait_procs(children, 5)[1]))


def test_a_worker_takes_the_learners_registration(monkeypatch):
    original = gym.spec("Pendulum-v1")
    monkeypatch.setitem(gym.registry, original.id, replace(original, max_episode_steps=2))

    class Fresh(InProcess):
        def _start(self):
            gym.registry[original.id] = original  # as a new process has it
            super()._start()

    batch = Fresh(original.id, noisy_policy(), **SIZES).collect()
    assert batch["next", "truncated"][0].flatten().tolist() == [False, True, False]


def test_an_env_is_spelt_as_for_train():
    batch = pool("gymnasium:make('Pendulum-v1', max_episode_steps=2)").collect()
    assert batch["next", "truncated"][0].flatten().tolist() == [False, True, False]


def test_the_seed_decides_everything():
    first, again, other = (pool(seed=seed).collect() for seed in (1, 1, 2))
    assert (first == again).all()
    for key in ("observation", "action"):
        assert not torch.isin(first[key], other[key]).any()


def test_batch_boundaries_leave_windows_and_noise_alone():
    policy = stateful_policy()[:-1]
    policy[2].final_sigma = None
    whole, halves = pool(policy=policy), pool(policy=policy)
    assert (whole.collect(24) == torch.cat([halves.collect(), halves.collect()], dim=1)).all()


def test_workers_act_with_the_current_statistics_and_do_not_change_them():
    policy = stateful_policy()[:2]
    collector = pool(policy=policy)
    policy[1](collector.collect())  # in training mode, so the normaliser learns
    batch = collector.collect()
    torch.testing.assert_close(batch["action"], policy[1].eval()(batch.clone())["action"])


def test_warm_up_and_decay_follow_the_total_of_all_workers_across_a_resume():
    def build():
        noise = GaussianNoise(SPEC, final_sigma=0.0, decay_steps=24)
        return pool(policy=constant_policy(noise, RandomWarmup(SPEC, steps=24)))

    first, second = build(), build()
    assert first.collect()["action"].all()
    second.load_state_dict(first.state_dict())
    assert second.collect()["action"].all()
    assert not second.collect()["action"].any()


def test_trajectory_ids_are_unique_over_workers():
    batch = pool(lambda: gym.make("Pendulum-v1", max_episode_steps=2)).collect()
    ids = batch["collector", "traj_ids"]
    assert torch.equal(ids[:, 0], ids[:, 1])
    assert ids.unique().numel() == 8


@pytest.mark.parametrize("backend", ["batched", "gymnasium"])
def test_a_resume_is_exact(backend, tmp_path):
    first = pool(policy=stateful_policy(), backend=backend)
    first.collect()
    write_tree(tmp_path / "state", "checkpoint", first.state_dict())
    second = pool(policy=stateful_policy(), backend=backend, seed=1)
    second.load_state_dict(read_tree(tmp_path / "state", "checkpoint"))
    assert second.restorable
    assert (first.collect() == second.collect()).all()


def test_an_unknown_simulator_resumes_with_new_episodes(tmp_path):
    first, second = (pool(partial(Probe, tmp_path)) for _ in range(2))
    before = first.collect()
    second.load_state_dict(first.state_dict())
    after = second.collect()
    assert not second.restorable
    assert after["is_init"][:, 0].all()
    assert not torch.isin(after["observation"][..., 0], before["observation"][..., 0]).any()


def test_a_function_that_returns_a_batch_decides_the_number_of_envs():
    collector = pool(lambda: make_env("Pendulum-v1", num_envs=3), envs_per_worker=1)
    assert collector.num_envs == 6
    assert collector.collect().shape == (6, 2)


def test_an_envs_warning_and_traceback_reach_the_learner(tmp_path):
    collector = pool(partial(Probe, tmp_path))
    (tmp_path / f"warn-{os.getpid()}").touch()
    with pytest.warns(UserWarning, match="the probe creaks") as caught:
        collector.collect()
    assert len(caught) == 1
    (tmp_path / f"raise-{os.getpid()}").touch()
    with pytest.raises(RunError, match=r"(?s)worker 0 .*in step.*ZeroDivisionError: the probe"):
        collector.collect()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers is 0"),
        ({"envs_per_worker": 1.5}, "envs_per_worker is 1.5"),
        ({"seed": -1}, "seed is -1"),
        ({"frames_per_batch": 6}, "multiple of the 4 environments"),
        ({"env": "Pendulum-v9"}, "Did you mean 'Pendulum-v1'"),
        ({"env": partial(Probe, threading.Lock())}, "cannot be sent to workers"),
        ({"env": lambda: 3}, "worker 0: the env function returned a int"),
        ({"policy": print}, "must be a TensorDict module"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        pool(**options)


def test_a_state_of_other_sizes_is_refused():
    state = pool().state_dict()
    with pytest.raises(InputError, match="of 2 workers, but this one has 1"):
        pool(workers=1).load_state_dict(state)
    with pytest.raises(InputError, match="of 2 environments, but this one has 3"):
        pool(envs_per_worker=3).load_state_dict(state)
