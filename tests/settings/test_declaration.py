from typing import Optional

import pytest

from modularl_td3 import InputError, TD3Recipe, setting
from modularl_td3.launch.resolve import resolve


def recipe(annotations=(), **body):
    return type("Mine", (TD3Recipe,), {"__annotations__": dict(annotations), **body})


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (float, -2, -2.0),
        ("float | None", 1, 1.0),
        (Optional[int], 1e3, 1000),  # noqa: UP045
        (tuple[float, ...], [1, 2, 3], (1.0, 2.0, 3.0)),
        (tuple[str, ...], "a", ("a",)),
        (tuple[str, ...], ["a", ("b", "c")], ("a", "b.c")),
        (dict, {"a": None}, {"a": None}),
    ],
)
def test_an_annotation_alone_makes_a_setting(annotation, given, expected):
    kind = recipe({"mine": annotation}, mine=expected)
    assert repr(resolve({"env": "Ant-v5", "recipe": kind, "mine": given}).mine) == repr(expected)


@pytest.mark.parametrize(
    ("annotations", "body", "message"),
    [
        ({}, {"hiden_sizes": (8,)}, "Mine.hiden_sizes has no annotation.*'hidden_sizes'"),
        ({"mine": list[int]}, {"mine": None}, r"such as tuple\[int, ...\]"),
        ({"mine": int | str}, {"mine": 1}, "is annotated"),
        ({"mine": int}, {}, "has no default"),
        ({"out": str}, {"out": "a"}, "named like an argument"),
        ({"mine": int}, {"mine": setting(1, "", needs=("histroy",))}, "Did you mean 'history'"),
        ({"grid": int}, {"grid": 8}, "named like an argument"),
        ({"mine": int}, {"mine": setting(1, "", needs="history")}, "must be a tuple of names"),
        ({"mine": int}, {"mine": setting(1, "", needs=("n_steps", 3))}, "override unused"),
        ({"mine": int}, {"mine": setting(1, "", choices=(1, 2))}, "choices, .* only to .* str"),
        ({"mine": str}, {"mine": setting("a", "", most=3)}, "most, .* only to .* int or float"),
        ({}, {"num_critics": 0}, "num_critics is 0, but must be"),
        ({}, {"presets": {"Ant-v5": {"gama": 1}}}, "Did you mean 'gamma'"),
    ],
)
def test_a_faulty_declaration_is_named(annotations, body, message):
    with pytest.raises(InputError, match=message):
        resolve({"env": "Ant-v5", "recipe": recipe(annotations, **body)})
