"""On a Ray of the test's own, which stays on loopback and has no dashboard or usage statistics."""

import ipaddress
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from modularl_td3.errors import InputError
from modularl_td3.internals.ray import in_one_machine_mode, without_dashboard_process
from modularl_td3.launch.resolve import resolve
from modularl_td3.launch.sweep.api import sweep
from modularl_td3.launch.sweep.job import Job, work
from tests.collectors.worker_checks import wait_until
from tests.launch.sweep.small import SMALL, note_step, noted_steps, press_ctrl_c
from tests.launch.sweep.test_sweep import assert_single_run, saved_step

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.processes

NODE = {"num_cpus": 1, "resources": {"TPU": 0}, "include_dashboard": False}


@pytest.fixture(autouse=True)
def own_ray(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # as a socket's path is
        monkeypatch.setenv("RAY_TMPDIR", short)
        yield


@pytest.fixture
def cluster(monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    with in_one_machine_mode(), without_dashboard_process():
        cluster = Cluster(initialize_head=True, head_node_args=NODE)
        try:
            cluster.add_node(**NODE)
            yield cluster
        finally:
            cluster.shutdown()


@pytest.mark.slow
def test_the_run_of_a_lost_node_is_resumed_on_the_other(cluster, tmp_path):
    [doomed] = cluster.worker_nodes
    doomed_id, waiting = doomed.node_id, tmp_path / "waiting"

    def hang_on_the_doomed_node(run):
        import ray

        note_step(run)
        if run.step == 60 and ray.get_runtime_context().get_node_id() == doomed_id:
            waiting.write_text(run.path.name)
            time.sleep(600)

    def remove_the_node():
        wait_until(waiting.exists)
        processes = psutil.Process().children(recursive=True)
        listening = [e for p in processes for e in p.net_connections() if e.status == "LISTEN"]
        cluster.remove_node(doomed, allow_graceful=False)
        return {ipaddress.ip_address(end.laddr.ip.removeprefix("::ffff:")) for end in listening}

    settings = {"steps": 100, "checkpoint_every": 40}
    with ThreadPoolExecutor() as threads, pytest.warns(UserWarning, match="is resumed from"):
        addresses = threads.submit(remove_the_node)
        options = {"ray_address": cluster.address, "callback": hang_on_the_doomed_node}
        paths = sweep("Pendulum-v1", seeds=[0, 1], out="out", **options, **SMALL | settings)
    assert addresses.result() and all(address.is_loopback for address in addresses.result())
    assert noted_steps(f"out/{waiting.read_text()}") == [20, 40, 60, 60, 80, 100]
    for seed, path in enumerate(paths):
        assert_single_run(path, seed=seed, **settings)
    assert not ray.is_initialized()


@pytest.mark.slow
def test_ctrl_c_saves_the_tasks_of_a_private_ray():
    interrupt = partial(press_ctrl_c, os.getpid())
    with pytest.raises(KeyboardInterrupt):
        options = SMALL | {"steps": 4000, "callback": interrupt, "threads": psutil.cpu_count()}
        sweep("Pendulum-v1", seeds=[0, 1], ray_address="local", out="out", **options)
    [path] = Path("out").glob("seed=*")  # the other task was waiting for CPUs
    assert 40 <= saved_step(path) == noted_steps(path)[-1] < 4000


@pytest.mark.slow
def test_a_run_that_fits_no_node_of_a_private_ray_is_refused():
    with pytest.raises(InputError, match="and a GPU"):
        sweep("Pendulum-v1", seeds=[0], ray_address="local", device="cuda")


def test_a_node_that_does_not_see_the_folder_says_so(tmp_path):
    job = Job.of(tmp_path / "unshared", "seed=0", resolve({"env": "Pendulum-v1"}), None, 1)
    ended = work(job, line=None)
    assert ended.state == "refused" and "every node mounts" in ended.reason
