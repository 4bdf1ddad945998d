"""No test here starts Ray: what would start a process or open a socket is replaced."""

import inspect
import ipaddress
import os
from unittest import mock

import pytest

from modularl_td3.collectors.ray_session import ray_session
from modularl_td3.internals import ray as internals

ray = pytest.importorskip("ray")
from ray._private import node, ray_constants, services  # noqa: E402


@pytest.fixture(autouse=True)
def outward(monkeypatch):
    """Ray finds its outward address through a socket."""
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "outward")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)


@pytest.fixture
def start_dashboard(monkeypatch):
    start = mock.Mock(return_value=("", None))
    monkeypatch.setattr(services, "start_api_server", start)
    return start


def start_head():
    """Run Ray's own start-up on a node whose other processes are stand-ins."""
    head = mock.MagicMock(_gcs_address=None, _gcs_client=None)
    head.start_api_server = lambda **options: node.Node.start_api_server(head, **options)
    head.get_log_file_names.return_value = (None, None)
    head._ray_params.include_dashboard = False
    node.Node.start_head_processes(head)


def is_on_loopback():
    host = services.resolve_ip_for_localhost("127.0.0.1")
    return host != "outward" and ipaddress.ip_address(host).is_loopback


def test_the_dashboards_process_is_left_out(start_dashboard):
    with internals.without_dashboard_process():
        start_head()
    assert not start_dashboard.called
    start_head()
    assert start_dashboard.called
    assert inspect.getsource(node).count("services.start_api_server(") == 1


def test_one_machine_mode_stays_on_loopback():
    with internals.in_one_machine_mode():
        assert is_on_loopback()
    assert not is_on_loopback()


def test_a_private_ray_starts_with_all_of_it(monkeypatch, start_dashboard):
    seen, environment = {}, dict(os.environ)

    def init(address, **options):
        start_head()
        seen.update(options, address=address, loopback=is_on_loopback(), **os.environ)
        os.environ["SET_BY_RAY"] = "1"

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", mock.Mock())
    with ray_session("local", cpus=1):
        assert dict(os.environ) == environment
    assert not start_dashboard.called
    assert (seen["address"], seen["loopback"], seen["include_dashboard"]) == ("local", True, False)
    assert seen[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == seen["RAY_USAGE_STATS_ENABLED"] == "0"


@pytest.mark.parametrize(
    "owner, name", [(node.Node, "start_api_server"), (ray_constants, "ENABLE_RAY_CLUSTER")]
)
def test_ray_is_not_started_once_a_name_is_gone(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    monkeypatch.setattr(ray, "init", mock.Mock())
    monkeypatch.setattr(ray, "shutdown", mock.Mock())
    with pytest.raises(AttributeError, match=name), ray_session("local", cpus=1):
        pass
    assert not ray.init.called
