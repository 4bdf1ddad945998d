import ipaddress
import os
import signal
import socket

import psutil
import pytest

from modularl_td3.collectors.ray_workers import RayWorkerCollector
from modularl_td3.errors import InputError
from tests.collectors import worker_checks as checks
from tests.collectors.worker_checks import Probe, noisy_policy

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.processes

CLUSTER = """
from modularl_td3.collectors.ray_session import ray_session

with ray_session("local", cpus=1) as ray:
    print(ray.get_runtime_context().gcs_address)
    input()
"""


def start(folder, address, workers=2):
    sizes = {"workers": workers, "envs_per_worker": 2, "frames_per_batch": 12}
    return RayWorkerCollector(
        lambda: Probe(folder), noisy_policy(), address=address, seed=0, compile=False, **sizes
    )


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_a_private_ray_stays_on_loopback_acts_and_names_a_dead_worker(tmp_path, capfd):
    me = psutil.Process()
    earlier = {*me.children(recursive=True), *me.net_connections()}
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    collector = start(tmp_path, "local")
    try:
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
        ids = checks.check_two_workers_act(collector)

        processes = set(me.children(recursive=True)) - earlier
        sockets = {end for process in {me, *processes} for end in process.net_connections()}
        sockets -= earlier
        assert any(end.status == psutil.CONN_LISTEN for end in sockets)
        assert all(is_loopback(end.laddr.ip) for end in sockets)
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)
        assert {*ids} < {process.pid for process in processes}

        with pytest.raises(InputError, match="connected to Ray at"):
            start(tmp_path, "local")
        assert capfd.readouterr() == ("", "")
        checks.check_death_behind_a_hanging_worker(collector, ids, tmp_path)
    finally:
        collector.shutdown()
    assert not ray.is_initialized()
    checks.wait_until(lambda: not any(map(checks.is_alive, processes)))


def test_an_unreachable_address_is_refused(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(InputError, match=f"cannot reach Ray at {address}"):
            start(tmp_path, address)


@pytest.mark.parametrize("address", ["", "locl", ":6379", "127.0.0.1:port"])
def test_a_malformed_address_is_refused(address, tmp_path):
    with pytest.raises(InputError, match="HOST:PORT"):
        start(tmp_path, address)


@pytest.mark.slow
def test_a_private_ray_survives_ctrl_c_but_not_the_learner(tmp_path):
    checks.check_ctrl_c_and_a_killed_learner(RayWorkerCollector, tmp_path)


@pytest.mark.slow
def test_a_cluster_is_joined_and_left_running(tmp_path):
    with checks.running_script(tmp_path, CLUSTER) as cluster:
        address = cluster.stdout.readline().strip()
        assert is_loopback(address.rpartition(":")[0])
        with pytest.raises(InputError, match="has 1 free CPUs"):
            start(tmp_path, address, workers=2)
        collector = start(tmp_path, address, workers=1)
        try:
            [worker] = checks.worker_ids(collector.collect())
        finally:
            collector.shutdown()
        assert worker != os.getpid()
        assert (tmp_path / f"closed-{worker}").exists()
        cluster.communicate("\n", timeout=checks.PATIENCE)
        assert cluster.returncode == 0
