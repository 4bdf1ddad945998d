"""Recording an environment's frames as a video file."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from modularl_td3.errors import InputError, import_extra
from modularl_td3.paths import user_path
from modularl_td3.storage.atomic import atomic_write

ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"codec": "libx264", "pix_fmt_out": "yuv420p"},
    ".gif": {"codec": "gif", "pix_fmt_out": "rgb8"},
}


@contextmanager
def recording(env: Any, file: str | Path | None) -> Iterator[Callable[[], None]]:
    """Yield a function that adds the env's `frame()`. With no file it does nothing."""
    if file is None:
        yield lambda: None
        return
    file = user_path(file)
    if (suffix := file.suffix.lower()) not in ENCODINGS:
        raise InputError(f"the video {file} must be named with {' or '.join(ENCODINGS)}.")
    ffmpeg = import_extra("imageio_ffmpeg", extra="video", purpose="a video")
    # ffmpeg reports a path that it cannot write late or never, so it gets a folder of its own.
    with atomic_write(file) as destination, tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, f"episode{suffix}")
        writer = None

        def add_frame() -> None:
            nonlocal writer
            frame = _frame(env)
            if writer is None:
                writer = ffmpeg.write_frames(
                    draft,
                    frame.shape[1::-1],
                    fps=_frame_rate(env),
                    macro_block_size=1,
                    ffmpeg_log_level="error",
                    **ENCODINGS[suffix],
                )
                writer.send(None)
            writer.send(frame)

        try:
            yield add_frame
        finally:
            if writer is not None:
                writer.close()
        destination.write(draft.read_bytes())


def _frame(env: Any) -> np.ndarray:
    try:
        with _without_display():
            frame = env.frame()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the environment's renderer failed ({type(error).__name__}: {error}). Without a "
            "display, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa, and that library installed."
        ) from error
    height, width, _ = frame.shape
    padding = [(0, height % 2), (0, width % 2), (0, 0)]  # H.264 needs even sides
    return np.pad(frame, padding, "edge")


@contextmanager
def _without_display() -> Iterator[None]:
    """Keep pygame and GLFW from complaining of a screen and a sound card that no one needs."""
    unset = [name for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="glfw")
            yield
    finally:
        for name in unset:
            del os.environ[name]


def _frame_rate(env: Any) -> float:
    source = env.envs[0] if hasattr(env, "envs") else getattr(env, "vector_env", env)
    return source.metadata.get("render_fps") or 30
