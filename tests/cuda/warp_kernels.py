"""Builds for sm_90 the Warp kernels that a task launches."""

from unittest import mock

import warp as wp

from modularl_td3.envs.mujoco.runtime import Graph


def launched_modules(env):
    """Return each module of a step and a reset, with the size of its blocks on a GPU."""
    simulator, modules = env.data, {}
    simulator._model.block_dim = type(simulator._model.block_dim)()  # not the CPU's

    def launch(kernel, dim=None, inputs=(), outputs=(), *, block_dim=None, **_):
        if kernel.is_generic:
            kernel.add_overload(kernel.infer_argument_types([*inputs, *outputs]))
        modules[kernel.module, block_dim or kernel.module.options["block_dim"]] = None

    with mock.patch.multiple(wp, launch=launch, launch_tiled=launch):
        Graph(simulator._record_step, wp.get_device("cpu"))
        if simulator._refresh:
            Graph(simulator._record_refresh, wp.get_device("cpu"))
    return list(modules)


def build(module, block_dim):
    """Return the machine code. Warp keeps it in its cache."""
    with mock.patch.dict(module.options, block_dim=block_dim):
        (path,) = wp.compile_aot_module(module, arch=90, use_ptx=False)
    return path.read_bytes()
