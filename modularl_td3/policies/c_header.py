"""A policy as one C99 header, for a microcontroller."""

import ctypes
import json
import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modularl_td3.capture.attempt import Attempt
from modularl_td3.capture.cpu.c99 import Inexpressible, Program, write_c
from modularl_td3.capture.cpu.compiler import CompilerError, find_compiler
from modularl_td3.capture.trace import as_graph
from modularl_td3.errors import InputError
from modularl_td3.policies.loading import sample_inputs

CHECKED_STEPS, TOLERANCE = 12, 1e-4  # of the actions' size
HEADER = """\
/* A policy that modularl_td3 trained. It is C99, and needs no heap and only math.h.

   {name}_act(observation, action) takes one step.
   {name}_reset() starts a new episode.

   An observation with a NaN or an infinity gives the action nearest to 0, and changes no state.
   It takes {constant:,} bytes of constants and {variable:,} of static memory, so call it from one
   thread and one source file.

{layout}
*/
#ifndef {upper}_H
#define {upper}_H

#include <math.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "-ffast-math would remove the checks for NaN"
#endif

#define {upper}_OBSERVATION_SIZE {inputs}
#define {upper}_ACTION_SIZE {outputs}

{definitions}

static inline void {name}_reset(void) {{
{reset}}}

static inline void {name}_act(const float *observation, float *action) {{
  const float *input = observation;
  float output[{upper}_ACTION_SIZE];
  (void)input;
{body}
  for (long i = 0; i < {upper}_ACTION_SIZE; i++) action[i] = output[i];
}}

{undefined}
#endif
"""


class FlatPolicy:
    """From one flat observation to one flat action, with what the policy carries kept inside."""

    def __init__(self, policy: Any, first_action: int) -> None:
        self._policy, self._first_action = policy, first_action
        self.entries = policy.architecture.observations
        self.state = [entry.zeros(1) for entry in policy.carried]
        spaces = policy.architecture
        self._bounds = torch.tensor([spaces.action_low, spaces.action_high])

    @torch.no_grad()
    def __call__(self, observation: Tensor) -> Tensor:
        parts = observation.split([math.prod(entry.shape) for entry in self.entries])
        inputs = [_cast(p, e.zeros(1)) for p, e in zip(parts, self.entries, strict=True)]
        outputs = self._policy(*inputs, *self.state)
        action, *after = outputs if self.state else [outputs]
        is_sound = (observation - observation).sum() == 0  # a cast to integers hides a NaN
        for state, value in zip(self.state, after, strict=True):
            state.copy_(value.where(is_sound, state))
        action = action.where(is_sound, self._policy.resting).flatten().float()
        return action.clamp(*self._bounds) if self._bounds.numel() else action + self._first_action


def to_header(policy: Any, description: dict[str, Any], stem: str) -> bytes:
    """Return the header, once a build of it has given the policy's own actions."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    name = name if name[:1].isalpha() else f"policy_{name}".rstrip("_")
    flat = FlatPolicy(policy, description["outputs"][0].get("start", 0))
    samples = sample_inputs(flat.entries, CHECKED_STEPS).values()
    steps = torch.cat([sample.reshape(CHECKED_STEPS, -1).float() for sample in samples], -1)
    steps[3, 0], steps[5, -1] = math.nan, math.inf
    wanted = torch.stack([flat(step) for step in steps])
    program = _program(flat, steps[0], name)
    header = HEADER.format(
        name=name,
        upper=name.upper(),
        inputs=steps.shape[1],
        outputs=wanted.shape[1],
        constant=program.constant_bytes,
        variable=program.variable_bytes,
        layout="\n".join(f"   {line}" for line in _layout(description, len(flat.entries))),
        definitions="\n".join(program.definitions),
        reset="".join(
            f"  for (long i = 0; i < {size}; i++) {array}[i] = 0;\n"
            for array, size in program.state.items()
        ),
        body="\n".join(f"  {line}" for line in program.body),
        undefined="\n".join(f"#undef {macro}" for macro in program.macros),
    )
    found = _run(header, name, steps.numpy(), wanted.shape[1])
    size = max([1, *map(abs, policy.architecture.action_low + policy.architecture.action_high)])
    if not (error := np.abs(found - wanted.numpy()).max()) <= TOLERANCE * size:
        raise InputError(
            f"As C, the policy's actions are off by {error:.2g}, so nothing is written. Use "
            "another format, or load_policy."
        )
    return header.encode()


def _program(flat: FlatPolicy, example: Tensor, name: str) -> Program:
    attempt = Attempt(flat, (example,), watched=False)
    attempt.undo()
    if not (cause := attempt.failure or attempt.obstacle):
        try:
            return write_c(as_graph(attempt.tracer, {}), name)
        except (Inexpressible, NotImplementedError) as error:
            cause = f"it uses {error}"
    raise InputError(
        f"The actor cannot be written as C: {cause}. Build it from linear layers, convolutions, "
        "normalisation and elementwise functions, or export it as .onnx."
    )


def _cast(values: Tensor, like: Tensor) -> Tensor:
    """In C, converting a float that an integer cannot hold is undefined."""
    if not (like.is_floating_point() or like.dtype == torch.bool):
        limits = torch.iinfo(like.dtype)
        values = values.nan_to_num().clamp(max(limits.min, -(2**30)), min(limits.max, 2**30))
    return values.to(like.dtype).reshape(like.shape)


def _layout(description: dict[str, Any], entries: int) -> list[str]:
    lines, start, action = [], 0, description["outputs"][0]
    for one in description["inputs"][:entries]:
        shape = one["shape"][1:]
        places = f"{start} to {(start := start + math.prod(shape)) - 1}"
        hot = f", 1 at the value minus {one['start']}" if "start" in one else ""
        lines.append(f"observation[{places}]: {_text(one['name'])}, of shape {shape}{hot}")
    low, high = (np.add(action[end], action.get("start", 0)).tolist() for end in ("low", "high"))
    lines.append(f"action: from {low} to {high}")
    sources: Sequence[str] = ("env", "dataset_columns")
    return lines + [f"{key}: {_text(description[key])}" for key in sources if description.get(key)]


def _text(value: Any) -> str:
    """As JSON, in which nothing opens or closes a comment, or makes a trigraph."""
    special = r"(?<=/)\*|\*(?=/)|(?<=\?)\?"
    return re.sub(special, lambda mark: f"\\u{ord(mark[0]):04x}", json.dumps(value, default=str))


def _run(header: str, name: str, steps: np.ndarray, outputs: int) -> np.ndarray:
    try:
        command = find_compiler().command
    except CompilerError as error:
        raise InputError(f"A header is built and tried before it is written. {error}.") from None
    source = f"{header}\nvoid step(const float *from, float *to) {{ {name}_act(from, to); }}\n"
    actions = np.zeros((len(steps), outputs), np.float32)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = Path(folder, "policy.so")
        options = ["-x", "c", "-std=c99", "-O0", "-", "-o", str(library), "-lm"]
        built = subprocess.run([*command, *options], input=source, capture_output=True, text=True)
        if built.returncode:
            raise InputError(
                f"The header does not compile, so nothing is written. {built.stderr[:500]}"
            )
        step = ctypes.CDLL(str(library)).step
        for observation, action in zip(steps, actions, strict=True):
            step(*(ctypes.c_void_p(array.ctypes.data) for array in (observation, action)))
    return actions
