"""`fulmen eval`."""

import argparse
import json
from typing import Any, cast

from omegaconf import OmegaConf

from fulmen.analysis import statistics
from fulmen.analysis.evaluate import EvaluationResult, derive_test_seed, run_evaluation
from fulmen.analysis.loading import extract_policy
from fulmen.analysis.run_env import build_env_config
from fulmen.analysis.video import prepare_video_recording, record_video
from fulmen.config.trust import Config
from fulmen.data.evaluation import Evaluation
from fulmen.envs.config import DEFAULT_MASK_METHOD
from fulmen.errors import UsageError
from fulmen.import_paths import describe_callable
from fulmen.runtime.checkpoint import KEY, find_checkpoint, read_checkpoint
from fulmen.runtime.migrations import migrate_config
from fulmen.runtime.outputs import check_writable
from fulmen.runtime.threads import use_threads
from fulmen.spaces import Spaces


def main(arguments: argparse.Namespace) -> int:
    if not arguments.episodes:
        raise UsageError("--episodes should be at least 1.")
    if arguments.video:
        prepare_video_recording(arguments.video)
        check_writable(arguments.video)
    path = find_checkpoint(arguments.run, f"{arguments.checkpoint}.ckpt")
    checkpoint = read_checkpoint(path)
    policy, saved_config = extract_policy(checkpoint, arguments.trust), checkpoint[KEY].get("config")
    if not saved_config and not arguments.env:
        raise UsageError(f"{path} has no config, so it does not name its env. Name it with --env.")
    saved_config = saved_config or _make_default_config(policy.spaces)
    env_kwargs = _parse_env_kwargs(arguments.env_kwargs)
    env_config = build_env_config(
        saved_config, arguments.trust, is_evaluation=True, env_kwargs=env_kwargs, env_id=arguments.env
    )
    eval_section = migrate_config(saved_config)["eval"]
    evaluation = Evaluation(
        arguments.episodes,
        deterministic=not arguments.sample,
        seed=derive_test_seed(eval_section["seed"]) if arguments.seed is None else arguments.seed,
        **{key: eval_section[key] for key in ("num_envs", "max_episode_steps") if key in eval_section},
    )
    result = run_evaluation(policy, env_config, evaluation)
    if arguments.video:
        with use_threads(1):
            record_video(policy, env_config, arguments.video, evaluation.seed, evaluation.deterministic)

    # The settings in which this env differs from the training env.
    changed_kwargs = eval_section.get("env_kwargs", {}) | env_kwargs
    changed_options = eval_section.get("reset_options", {})
    if arguments.json:
        changes = {"env_kwargs": changed_kwargs} if eval_section.get("env_kwargs") else {}
        _print_json(result, changes | ({"reset_options": changed_options} if changed_options else {}))
        return 0
    env_name = env_config.id if isinstance(env_config.id, str) else describe_callable(env_config.id)["_target_"]
    env_steps, action_mode = checkpoint[KEY]["clock"]["env_steps"], "sampled" if arguments.sample else "deterministic"
    print(f"{env_name}, {path} at step {env_steps:,}, {evaluation.episodes} episode(s), {action_mode}")
    for label, values in {"kwargs": changed_kwargs, "options": changed_options}.items():
        if values:
            print(f"  {label:<7} {' '.join(f'{key}={value}' for key, value in values.items())}")
    _print_table(result)
    if arguments.video:
        print(f"  video   {arguments.video}")
    return 0


def _print_json(result: EvaluationResult, changed_settings: Config) -> None:
    mean, low, high = statistics.bootstrap_estimate(statistics.compute_mean, result.returns)
    summary = {
        "return_mean": mean,
        "return_std": result.std,
        "episodes": len(result.returns),
        "return_low": low,
        "return_high": high,
    }
    print(json.dumps(summary | _get_other_metrics(result) | changed_settings | {"returns": result.returns.tolist()}))


def _print_table(result: EvaluationResult) -> None:
    mean, low, high = statistics.bootstrap_estimate(statistics.compute_mean, result.returns)
    interval = "" if low is None else f"  (95% interval of the mean: {low:.5g} to {high:.5g})"
    print(f"  return  {mean:.5g} ± {result.std:.3g}{interval}")
    print(f"  range   {result.returns.min():.5g} to {result.returns.max():.5g}")
    for name, value in _get_other_metrics(result).items():
        print(f"  {name:<7} {value:.5g}")


def _get_other_metrics(result: EvaluationResult) -> dict[str, float]:
    metrics = {name.removeprefix("eval/"): value for name, value in result.metrics.items()}
    return {name: value for name, value in metrics.items() if name not in ("return", "return_std")}


def _make_default_config(spaces: Spaces) -> Config:
    """Return the config to use for a checkpoint that was saved without one."""
    env_section: Config = {
        "id": None,
        "wrappers": [],
        "kwargs": {},
        "obs_keys": spaces.obs_keys,
        "frame_stack": spaces.frame_stack,
        "mask_method": DEFAULT_MASK_METHOD if spaces.mask_in_info else None,
    }
    return {"seed": 0, "env": env_section, "eval": {}}


def _parse_env_kwargs(items: list[str]) -> dict[str, Any]:
    for item in items:
        if "=" not in item:
            raise UsageError(f"--env-kwargs takes KEY=VALUE, but got {item!r}.")
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.from_dotlist(items)))
