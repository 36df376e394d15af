"""Recording one episode as a video, with no display."""

import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from fulmen.data.collector import Collector
from fulmen.envs.base import Envs
from fulmen.envs.config import EnvConfig
from fulmen.envs.isaac_lab import is_isaac_lab_spec
from fulmen.envs.make import make_envs, probe_spaces
from fulmen.envs.native import accepts_argument
from fulmen.envs.registry import get_env_family, get_spec
from fulmen.envs.serial import SerialEnvs
from fulmen.envs.simulator import is_simulator_config
from fulmen.errors import UsageError, import_extra
from fulmen.nn.policy import Policy
from fulmen.runtime.outputs import check_writable
from fulmen.runtime.randomness import EVALUATION_STREAMS, fork_rng, seed_generators
from fulmen.seeds import Stream, derive_seed
from fulmen.spaces import Spaces

_MAX_STEPS_BY_SUFFIX = {".mp4": 10_000, ".gif": 1_000}  # the GIF writer holds all frames in memory
_MAX_GIF_FPS = 25
_DEFAULT_FPS = 30
_ATARI_FPS = 15
_ATARI_SCREEN_KWARGS = {"grayscale": False, "img_height": 210, "img_width": 160}


class _RenderableEnv(NamedTuple):
    envs: Envs
    """The adapter of one env."""
    render_frame: Callable[[], np.ndarray]
    """Call this once after the reset and once after each step."""
    fps: float


def prepare_video_recording(path: Path) -> None:
    """Call this before making any env: MuJoCo chooses its renderer when it is imported."""
    if path.suffix.lower() not in _MAX_STEPS_BY_SUFFIX:
        raise UsageError(f"The video {path} should end in .mp4 or .gif.")
    import_extra("imageio", extra="video")
    import_extra("imageio_ffmpeg", extra="video")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        # The default backends, GLFW and X11, fail without a display.
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def check_env_renderable(policy: Policy, config: EnvConfig | None) -> None:
    """Render one frame at start-up, so that a run does not fail at its first evaluation."""
    if config is None:
        raise UsageError("eval.video needs evaluation, but eval.episodes is 0.")
    with fork_rng(), _open_renderable_env(config, policy.actor_spaces, env_seed=0) as renderable:
        renderable.envs.reset([0])
        renderable.render_frame()


def record_video(policy: Policy, config: EnvConfig, path: Path, seed: int, deterministic: bool = True) -> None:
    """Write the first episode of the evaluation with `seed` to `path`."""
    imageio, suffix = import_extra("imageio.v2", extra="video"), path.suffix.lower()
    check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    env_seed = derive_seed(seed, Stream.EVAL_ENV)
    spaces = policy.actor_spaces
    with fork_rng(policy.device), _open_renderable_env(config, spaces, env_seed) as (envs, render_frame, fps):
        seed_generators(seed, 0, EVALUATION_STREAMS)
        collector = Collector(envs, policy, storage=1, deterministic=deterministic)
        collector.reset([env_seed])
        if suffix == ".gif":
            stride = math.ceil(round(fps) / _MAX_GIF_FPS)
            writer_options: dict[str, Any] = {"duration": 1000 * stride / fps, "loop": 0}
        else:
            stride, writer_options = 1, {"fps": fps, "macro_block_size": 2, "ffmpeg_log_level": "error"}
        frame = render_frame()
        with imageio.get_writer(path.absolute(), **writer_options) as writer:
            while not collector.episodes and collector.vector_steps < _MAX_STEPS_BY_SUFFIX[suffix]:
                if collector.vector_steps % stride == 0:
                    writer.append_data(frame)
                collector.collect()
                frame = render_frame()


@contextlib.contextmanager
def _open_renderable_env(config: EnvConfig, spaces: Spaces, env_seed: int) -> Iterator[_RenderableEnv]:
    is_simulator, is_atari = is_simulator_config(config), get_env_family(config.id) == "atari"
    if isinstance(config.id, gym.vector.VectorEnv):
        raise UsageError("A video needs an env of its own. Pass an env id or a factory function, not a vector env.")
    config = dataclasses.replace(config, num_envs=1, vectorization="native" if is_simulator else "sync")
    if _takes_render_mode(config.id) if is_simulator else isinstance(config.id, str) and not is_atari:
        config = dataclasses.replace(config, kwargs=config.kwargs | {"render_mode": "rgb_array"})
    with contextlib.closing(make_envs(config, spaces)) as envs:
        if is_atari:
            with contextlib.closing(_AtariRenderer(envs, config, env_seed)) as renderer:
                yield _RenderableEnv(envs, renderer.render_frame, _ATARI_FPS)
            return
        assert isinstance(envs, SerialEnvs)
        envs.construct_envs([env_seed])
        (env,) = envs.envs
        if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UsageError('A video needs an env that has the render mode "rgb_array".')
        render_frame = functools.partial(_render_env, env, config)
        yield _RenderableEnv(envs, render_frame, env.metadata.get("render_fps", _DEFAULT_FPS))


def _takes_render_mode(source: Any) -> bool:
    if isinstance(source, str) and is_isaac_lab_spec(get_spec(source)):
        raise UsageError(f"Fulmen cannot record {source}, since a process can hold one Isaac Lab env.")
    if get_env_family(source) == "gymnax":
        raise UsageError(f"Fulmen cannot record {source}, since gymnax's envs have no render mode.")
    return accepts_argument(source, "render_mode")


def _render_env(env: gym.Env[Any, Any], config: EnvConfig) -> np.ndarray:
    try:
        return np.asarray(env.render(), np.uint8)
    except (ImportError, AttributeError, RuntimeError) as error:
        if get_env_family(config.id) != "mujoco":
            raise
        raise UsageError(
            f"MuJoCo cannot render ({error}). It needs EGL: on Debian, libegl1 and libgl1-mesa-dri."
        ) from None


class _AtariRenderer:
    """ALE's vector env cannot render. A second one with the same seed and actions observes the full colour screen."""

    def __init__(self, policy_envs: Envs, config: EnvConfig, env_seed: int) -> None:
        config = dataclasses.replace(config, kwargs=config.kwargs | _ATARI_SCREEN_KWARGS, frame_stack=1)
        self._policy_envs, self._screen_envs = policy_envs, make_envs(config, probe_spaces(config))
        self._screen_envs.reset([env_seed])
        self._is_first_frame = True

    def render_frame(self) -> np.ndarray:
        """Repeat the policy's last action, and return the screen at twice its size."""
        step_buffers = self._screen_envs.step_buffers
        if not self._is_first_frame:
            step_buffers.action["action"][:] = self._policy_envs.step_buffers.action["action"]
            self._screen_envs.step()
        self._is_first_frame = False
        return step_buffers.obs["obs"][0, 0].repeat(2, axis=0).repeat(2, axis=1)

    def close(self) -> None:
        self._screen_envs.close()
