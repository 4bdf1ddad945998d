from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modularl_td3 import InputError, TD3Loss
from modularl_td3.settings.import_names import import_named, name_of

SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e300, 1e300)
PLAIN = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.tuples(inner, inner), max_leaves=4)


@given(PLAIN, PLAIN)
def test_a_partial_comes_back_with_its_arguments(first, named):
    again = import_named("loss", name_of(partial(TD3Loss, first, weight=named)))
    assert repr(again) == repr(partial(TD3Loss, first, weight=named))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (TD3Loss, "modularl_td3:TD3Loss()"),
        (partial(dict, a=np.float64(0.5), b=np.int64(2)), "builtins:dict(a=0.5, b=2)"),
        (partial(dict, a=1, b=np.ones(3)), "<builtins:dict(a=1)>"),
        (partial(lambda a: a, a=1), f"<{__name__}:<lambda>(a=1)>"),
    ],
)
def test_only_what_cannot_come_back_is_in_angle_brackets(function, name):
    assert name_of(function) == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("examples/own_networks.py:actor", "without .py"),
        ("builtins:nothing", "cannot be imported"),
        ("math:pi", "which is a float"),
        ("builtins:dict(a=print(1))", "must be Python literals"),
        ("builtins:dict(a=1)(b=2)", "must be Python literals"),
        ("builtins:dict(a=1", "must be Python literals"),
        ("builtins:dict(**{'a': 1})", "must be Python literals"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        import_named("actor", name)
