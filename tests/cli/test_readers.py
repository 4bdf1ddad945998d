import pytest

from modularl_td3 import InputError
from modularl_td3.cli.parser import parse


@pytest.mark.parametrize(
    "line",
    [
        "train Ant-v5 --hidden-sizes 1,024 512",
        "train Ant-v5 --env-kwargs max_episode_steps=2,000",
        "sweep Ant-v5 --seeds 0 --grid warmup_steps=1,000,10,000",
        "bench --num-envs 64 4,096",
    ],
)
def test_a_thousands_comma_is_refused_where_commas_separate_values(line):
    with pytest.raises(InputError, match="Write a thousand as 1000"):
        parse(line.split())


def test_other_commas_are_read():
    line = "sweep A --seeds 0,100 --steps 1,024 --grid tau=1,0.005 --env-kwargs name=a1,000"
    flags = parse(line.split())
    assert (flags["seeds"], flags["steps"]) == ([0, 100], 1024)
    assert (flags["grid"], flags["env_kwargs"]) == ({"tau": [1, 0.005]}, {"name": "a1,000"})
