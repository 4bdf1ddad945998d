import pytest

from examples import offline, warm_start


@pytest.mark.slow
def test_the_offline_example_improves_on_its_log(tmp_path):
    logged, learned = offline.main(tmp_path)
    print(f"{logged:.0f} in the log, {learned:.0f} learned")
    assert learned > logged


@pytest.mark.slow
def test_the_warm_start_example_adapts_to_the_heavier_plant(tmp_path):
    before, after = warm_start.main(tmp_path)
    print(f"{before:.0f} before, {after:.0f} after")
    assert after > before
