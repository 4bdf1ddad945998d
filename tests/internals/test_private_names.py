"""Other libraries' private names are used in `modularl_td3.internals` alone."""

import ast
import importlib
import inspect
import re
from functools import cache
from pathlib import Path

import pytest

import modularl_td3

PACKAGE = Path(modularl_td3.__file__).parent
# Public in spite of the underscore: named tuples' members, `os._exit` and the keys of masks.
DOCUMENTED = {"_asdict", "_replace", "_fields", "_exit", "_reset", "_step", "_log"}
# What a library's base class has its subclasses define, and the test that fails without it.
HOOKS = {
    "_AcceptedKeys": "objectives/test_torchrl_interface.py::test_nested_keys",
    "_apply": "objectives/test_critics.py::test_an_earlier_optimiser_survives_casting_and_loading",
    "_make_vmap": "objectives/test_td3.py::test_time_limits_bootstrap_from_the_smaller_critic",
    "_call": "envs/test_borders.py::test_a_torchrl_env_is_held_to_its_specs",
    "_empty": "internals/test_torchrl.py::test_emptying_a_buffer_empties_its_sampler",
    "_get_entropy": "recipes/test_on_device.py::test_on_the_meta_device",
    "_maybe_fallback_update": "internals/test_torchrl.py::test_a_collector_is_handed_new_weights",
    "_set_seed": "envs/test_protocol.py::test_episodes_depend_on_the_seed_alone",
    "_use_buffers": "internals/test_torchrl.py::test_a_worker_has_what_torchrls_loop_reads",
}
AFFIX_METHODS = ("startswith", "endswith", "removeprefix", "removesuffix")


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in DOCUMENTED


def is_ours(name):
    return name.partition(".")[0] == "modularl_td3"


def defined_in(tree):
    """The names that some code gives to its functions, variables and own attributes."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif is_on_self(node) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return names


def is_on_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")


@cache
def members(kind):
    try:
        return set(vars(kind)) | set(re.findall(r"self\.(_\w+)", inspect.getsource(kind)))
    except (OSError, TypeError):  # written in C
        return set(vars(kind))


def fragments(tree):
    """The strings that are only parts of names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield from node.values
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in AFFIX_METHODS:
            yield from node.args


def private_names(source, namespace, nearby=frozenset()):
    """Return what a module imports, reads, writes, overrides or names in a string."""
    tree = ast.parse(source)
    own, parts, found = defined_in(tree) | nearby, set(fragments(tree)), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [start + alias.name for alias in node.names]
            found.update(part for path in paths if not is_ours(path) for part in path.split("."))
        elif isinstance(node, ast.Attribute) and not is_on_self(node):
            found |= {node.attr} - own
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node not in parts and re.fullmatch(r"[\w.]+", node.value):
                found |= set(node.value.split(".")) - own
        elif isinstance(node, ast.ClassDef) and node.name in namespace:
            bases = namespace[node.name].__mro__[1:]
            theirs = set().union(*(members(b) for b in bases if not is_ours(b.__module__)))
            used = {part.attr for part in ast.walk(node) if is_on_self(part)}
            found |= (used | defined_in(node)) & theirs
    return set(filter(is_private, found))


@cache
def defined_under(folder):
    return set().union(*(defined_in(ast.parse(path.read_text())) for path in folder.glob("*.py")))


def findings():
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        if parts[0] not in ("internals", "__main__"):
            name = ".".join(["modularl_td3", *parts]).removesuffix(".__init__")
            namespace = vars(importlib.import_module(name))
            for private in private_names(path.read_text(), namespace, defined_under(path.parent)):
                yield parts, private


def test_no_private_name_is_used_outside_internals():
    pytest.importorskip("mujoco_warp")  # every module is imported, for its classes' bases
    assert not [f"{'/'.join(parts)}.py: {name}" for parts, name in findings() if name not in HOOKS]


@pytest.mark.parametrize("hook", HOOKS)
def test_each_hook_has_its_test(hook):
    file, test = HOOKS[hook].split("::")
    assert f"def {test}(" in (Path(__file__).parents[1] / file).read_text()


def test_each_way_of_using_one_is_found():
    source = """
import torch._dynamo
from torch.utils._pytree import tree_map
from torch import _VF, nn

class Layer(nn.Module):
    def _apply(self, function):
        self._mine = self._buffers, function.weight._version, getattr(function, "_base")
        return Layer()._mine
"""
    namespace = {"Layer": type("Layer", (importlib.import_module("torch.nn").Module,), {})}
    expected = {"_dynamo", "_pytree", "_VF", "_apply", "_buffers", "_version", "_base"}
    assert private_names(source, namespace) == expected
