"""PyTorch's private names. Each is looked up when it is used, and has a test."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

Handler = Callable[[Any, tuple, dict[str, Any]], Any]

TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # each a dict, or None


def intercept(handler: Handler) -> AbstractContextManager:
    """Within the block, `handler(operation, args, kwargs)` stands in for each ATen operation."""
    return _interceptor()(handler)


def unintercepted() -> AbstractContextManager:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


@cache
def _interceptor() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunction():
                return self.handler(func, args, kwargs or {})

    return Interceptor


def name(operation: Any) -> str:
    """Such as "add_" for `aten.add_.Tensor`. Other libraries' operations keep their namespace."""
    return operation.name().partition(".")[0].removeprefix("aten::")


def arguments(operation: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments by name, with the defaults, in the order of the schema."""
    defaults = _schema(operation)[0]
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written(operation: Any, given: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among `arguments` that the operation changes."""
    names = _schema(operation)[1]
    if given.get("training"):  # batch norm's schema hides that it writes its statistics
        names = [*names, "running_mean", "running_var"]
    return tensors([given.get(name) for name in names])


@cache
def _schema(operation: Any) -> tuple[dict[str, Any], list[str]]:
    declared = operation._schema.arguments
    changed = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
    return {argument.name: argument.default_value for argument in declared}, changed


def tensors(value: Any) -> list[Tensor]:
    """Return the tensors among an operation's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    found = []
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            found += tensors(item)
    return found


@cache
def composite(operation: Any) -> Callable[..., Any] | None:
    """Return the function of an operation that is nothing but other operations."""
    if operation.namespace == "prims":
        return getattr(operation, "impl_aten", None)
    key = torch._C.DispatchKey
    if operation.has_kernel_for_dispatch_key(key.CPU):
        return None
    if torch._C._dispatch_has_kernel_for_dispatch_key(
        operation.name(), key.CompositeImplicitAutograd
    ):
        return lambda *args, **kwargs: operation._op_dk(
            key.CompositeImplicitAutograd, *args, **kwargs
        )
    return None


def decompositions(operations: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(list(operations)))


def storage_id(tensor: Tensor) -> int:
    """Identify a tensor's memory, even if it is empty or has no address."""
    return tensor.untyped_storage()._cdata


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def tracing_flags() -> tuple[Any, Any]:
    """Return whether PyTorch is compiling, and whether distributions validate their arguments."""
    return torch.compiler._is_compiling_flag, Distribution._validate_args


def set_tracing_flags(compiling: Any, validating: Any) -> None:
    torch.compiler._is_compiling_flag, Distribution._validate_args = compiling, validating


@cache
def global_hooks() -> list[dict]:
    """Return the registries of the hooks that run for every module."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def compile_with_inductor(graph: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
    from torch import _inductor

    return _inductor.compile(graph, inputs, dict(options))


def default_inductor_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()
