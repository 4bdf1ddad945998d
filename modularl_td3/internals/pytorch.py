"""PyTorch's private names. Each is looked up when it is used, and has a test."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from threading import get_ident
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from modularl_td3.internals.patching import replaced

Function = TypeVar("Function", bound=Callable[..., Any])
Handler = Callable[[Any, tuple, dict[str, Any]], Any]

TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # each a dict, or None
SUBMODULES = "_modules"
# What every module has, and a functional call or an eval pass may replace for a while.
MODULE_STATE = frozenset({SUBMODULES, "_parameters", "_buffers", "training"})
# Where a recurrent layer remembers the weights that it last ran on.
WEIGHT_CACHES = ("_flat_weights", "_flat_weight_refs")
# Operations that copy LAPACK's status to the host, and what to do about each.
WAIT_ON_A_GPU = {
    "_linalg_check_errors": "use the function's _ex form, such as torch.linalg.solve_ex",
    **dict.fromkeys(
        ("_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_lstsq", "linalg_pinv"),
        "this decomposition waits for the GPU; use torch.linalg.solve_ex or cholesky_ex",
    ),
}


def intercept(handler: Handler) -> AbstractContextManager:
    """Within the block, `handler(operation, args, kwargs)` stands in for each ATen operation."""
    return _interceptor()(handler)


def unintercepted() -> AbstractContextManager:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def without_function_modes() -> AbstractContextManager:
    return torch._C.DisableTorchFunction()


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


def compiling() -> AbstractContextManager:
    """Make `torch.compiler.is_compiling()` true in this thread.

    The one public way is to run inside a backend of `torch.compile`, which rewinds the random
    generators afterwards.
    """
    if torch.__version__ >= "2.16.0.dev0":
        return torch.compiler._compile_session_context()
    return _in_this_thread(torch.compiler, "_is_compiling_flag", True)


def without_validation() -> AbstractContextManager:
    """Keep this thread's distributions from checking their arguments, which reads values."""
    return _in_this_thread(Distribution, "_validate_args", False)


def _in_this_thread(owner: object, flag: str, value: bool) -> AbstractContextManager:
    elsewhere, thread = getattr(owner, flag), get_ident()

    class Flag:
        def __bool__(self) -> bool:
            return value if get_ident() == thread else bool(elsewhere)

    return replaced(owner, flag, Flag())


@cache
def global_hooks() -> list[dict]:
    """Return the registries of the hooks that run for every module."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def default_inductor_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def registries(layer: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts of a layer's own parameters and buffers. Writing to them has no checks."""
    return layer._parameters, layer._buffers


def forward_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


@contextmanager
def overriding_call(layers: list[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `handler(layer, run, *args, **kwargs)` stands in for each layer's call."""
    # Calling a module calls this attribute if it has one. `torch.compile` knows only `forward`.
    name = "forward" if torch.compiler.is_dynamo_compiling() else "_compiled_call_impl"
    before = [layer.__dict__.get(name) for layer in layers]
    for layer, own in zip(layers, before, strict=True):
        run = layer.forward if name == "forward" else own or layer._call_impl
        layer.__dict__[name] = partial(handler, layer, run)
    try:
        yield
    finally:
        for layer, own in zip(layers, before, strict=True):
            del layer.__dict__[name]
            if own is not None:
                layer.__dict__[name] = own


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def views_like(flat: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Part a vector into views with the shapes of `tensors`, in one call."""
    return torch._utils._unflatten_dense_tensors(flat, tensors)


def times_changed(tensor: Tensor) -> int:
    """Count the operations that have changed a tensor in place."""
    return 0 if torch.compiler.is_dynamo_compiling() or tensor.is_inference() else tensor._version


def gradient_hooks(tensor: Tensor) -> list[dict[int, Callable]]:
    """Return the hooks that run before a gradient is added to `.grad`, and those that run after."""
    return [tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}]


def gradient_is_wanted(leaf_node: Any) -> bool:
    """Whether the backward pass under way gives a leaf its gradient, in `.grad` or as a result."""
    try:
        return torch._C._will_engine_execute_node(leaf_node)
    except RuntimeError:  # as it does for a leaf that `torch.autograd.grad` was asked for
        return True


@contextmanager
def without_gradient_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    saved = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, contents in saved:
            hooks.update(contents)


def register_generator(graph: Any, generator: torch.Generator) -> None:
    """Later releases find a CUDA graph's generators themselves, and deprecate the call."""
    if hasattr(graph, "register_generator_state"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*register_generator_state")
            graph.register_generator_state(generator)
