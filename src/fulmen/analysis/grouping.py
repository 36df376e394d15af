"""Partitioning runs into tasks, whose scores mean the same, and a task's runs into groups of seeds."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from fulmen.analysis.records import READ_ERRORS, Run, Settings, read_settings
from fulmen.analysis.runs import CONFIG_FILE

# These change what a score means, so runs that differ in them are never compared or pooled.
_ENV_KEYS = ("env.id", "env.kwargs", "env.wrappers", "env.sticky_actions", "env.reset_options")
_EVALUATION_ENV_KEYS = ("eval.env", "eval.env_kwargs", "eval.reset_options")
_EPISODE_LIMIT_KEY = "eval.max_episode_steps"
# These change neither what is learned nor what a score means.
_IGNORED_KEYS = (
    "seed",
    "run_dir",
    "resume",
    "trust",
    "preset",
    "log_every_steps",
    "checkpoint",
    "logger",
    "eval",
    "env.log_info",
    "env.log_info_sum",
    "env.restore",
    "collector.address",
)


def partition_items[Item](items: Iterable[Item], get_key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the classes of items with equal keys, in the order of their first members."""
    classes: dict[Hashable, list[Item]] = {}
    for item in items:
        classes.setdefault(get_key(item), []).append(item)
    return list(classes.values())


def split_tasks(runs: list[Run]) -> Iterator[tuple[str, list[Run]]]:
    """Yield each task's name and runs. Runs that are not scored by evaluations form a separate task on each env."""
    for env_label, env_runs in _split_by_settings(
        runs, lambda run: _select_settings(run.settings, _ENV_KEYS), ("env.id",)
    ):
        env_words = [env_runs[0].settings["env.id"], *_format_label(env_label, omit="env.id")]
        for label, task_runs in _split_by_evaluation([run for run in env_runs if run.is_evaluated]):
            yield " ".join(env_words + _format_label(label)), task_runs
        if unevaluated_runs := [run for run in env_runs if not run.is_evaluated]:
            yield " ".join(env_words), unevaluated_runs


def _split_by_evaluation(runs: list[Run]) -> Iterator[tuple[Settings, list[Run]]]:
    """The label has each setting by which the evaluation departs from the default, even if all runs share it."""

    def get_label(run: Run) -> Settings:
        label = _drop_unset(_select_settings(run.settings, _EVALUATION_ENV_KEYS))
        return label | ({"eval.deterministic": "False"} if run.settings.get("eval.deterministic") == "False" else {})

    for members in partition_items(runs, lambda run: frozenset(get_label(run).items())):
        if any(map(_has_env_time_limit, members)) or not any(map(_may_have_reached_limit, members)):
            yield get_label(members[0]), members
            continue
        for limit_label, task_runs in _split_by_settings(
            members, lambda run: _select_settings(run.settings, [_EPISODE_LIMIT_KEY])
        ):
            yield get_label(members[0]) | limit_label, task_runs


def _has_env_time_limit(run: Run) -> bool:
    """Since format 1, which had no null limit, `eval/cut_fraction` is absent only if the env limits its episodes."""
    return run.settings.get(_EPISODE_LIMIT_KEY) == "None" and not len(run.get_values("eval/cut_fraction"))


def _may_have_reached_limit(run: Run) -> bool:
    """Return False if the metrics show that `eval.max_episode_steps` cut no evaluation episode."""
    if len(cut_fractions := run.get_values("eval/cut_fraction")):
        return bool(cut_fractions.any())
    mean_lengths = run.get_values("eval/length")  # all that format 1 logs
    limit, episode_count = run.settings.get(_EPISODE_LIMIT_KEY, ""), run.settings.get("eval.episodes", "")
    if not (len(mean_lengths) and limit.isdecimal() and episode_count.isdecimal()):
        return True
    longest_possible = (mean_lengths.max() - 1) * int(episode_count) + 1
    return bool(longest_possible >= int(limit))


def split_groups(runs: list[Run]) -> Iterator[tuple[str, list[Run]]]:
    """Yield the label and the runs of each group within one task."""
    parent_labels: dict[Run, Settings] = {}
    for members in partition_items(runs, lambda run: _get_training_signature(run.settings)):
        parent_labels |= _label_parents([run for run in members if _has_parent(run.settings)])

    def get_settings(run: Run) -> Settings:
        return _omit_settings(run.settings, _IGNORED_KEYS + _ENV_KEYS) | parent_labels.get(run, {})

    for label, members in _split_by_settings(runs, get_settings, ("algo", "buffer")):
        yield " ".join(_format_label(label)) or f"algo={members[0].settings.get('algo')}", members


def _label_parents(runs: list[Run]) -> dict[Run, Settings]:
    """Give one `init_from` label to runs that each start from a parent of their own, if those parents are alike."""
    single_seed_runs = [
        run
        for siblings in partition_items(runs, lambda run: run.settings["init_from"])
        for run in siblings
        if len({sibling.settings.get("seed") for sibling in siblings}) == 1
    ]
    labels: dict[Run, Settings] = {}
    for members in partition_items(single_seed_runs, _get_parent_signature):
        first_path, *other_paths = dict.fromkeys(run.settings["init_from"] for run in members)
        if other_paths:
            labels |= {run: {"init_from": f"{first_path} and {len(other_paths)} more"} for run in members}
    return labels


def _get_parent_signature(run: Run) -> Hashable:
    """Parents are alike if they differ only in their seed, or, if they cannot be read, share a directory."""
    path = Path(run.settings["init_from"])
    checkpoint_name = path.name if path.suffix == ".ckpt" else "last.ckpt"
    if settings := read_parent_settings(run):
        return checkpoint_name, _get_training_signature(settings)
    return checkpoint_name, _get_parent_directory(run).parent


def _get_parent_directory(run: Run) -> Path:
    path = Path(run.settings["init_from"])
    return path.parent.parent if path.suffix == ".ckpt" else path


def read_parent_settings(run: Run) -> Settings | None:
    """`init_from` is relative to the training's working directory, which is usually an ancestor of the run."""
    for working_directory in (*run.directory.absolute().parents, Path()):
        try:
            directory = working_directory / _get_parent_directory(run).expanduser()
            if (directory / CONFIG_FILE).is_file():
                return read_settings(directory)
        except (*READ_ERRORS, RuntimeError):
            return None
    return None


def _has_parent(settings: Settings) -> bool:
    return settings.get("init_from", "None") != "None"


def _get_training_signature(settings: Settings) -> Hashable:
    training_settings = _drop_unset(_omit_settings(settings, (*_IGNORED_KEYS, "init_from")))
    return frozenset(training_settings.items()), _has_parent(settings)


def _select_settings(settings: Settings, names: Iterable[str]) -> Settings:
    """Return the settings whose keys are among `names`, or lie below one of them."""
    prefixes = tuple(f"{name}." for name in names)
    return {key: value for key, value in settings.items() if f"{key}.".startswith(prefixes)}


def _omit_settings(settings: Settings, names: Iterable[str]) -> Settings:
    selected = _select_settings(settings, names)
    return {key: value for key, value in settings.items() if key not in selected}


def _drop_unset(settings: Settings) -> Settings:
    """A null or empty setting equals one that an earlier release lacks. An env's argument keeps its null."""
    arguments = _select_settings(settings, ("env.kwargs", "eval.env_kwargs"))
    return {key: value for key, value in settings.items() if value not in ("None", "[]") or key in arguments}


def _split_by_settings(
    runs: list[Run], get_settings: Callable[[Run], Settings], first_keys: tuple[str, ...] = ()
) -> list[tuple[Settings, list[Run]]]:
    """Return each class of runs with equal settings, labelled with the settings that distinguish it from the others.

    A label omits settings that follow from those of `first_keys`, such as an algorithm's defaults.
    """
    classes = partition_items(runs, lambda run: frozenset(_drop_unset(get_settings(run)).items()))
    variants = [get_settings(members[0]) for members in classes]
    set_values = [_drop_unset(variant) for variant in variants]
    labels: list[Settings] = [{} for _ in classes]
    for key in dict.fromkeys([*first_keys, *sorted({key for variant in variants for key in variant})]):
        for indices in partition_items(range(len(classes)), lambda index: tuple(labels[index].items())):
            if len({set_values[index].get(key) for index in indices}) > 1:
                for index in indices:
                    labels[index] |= {key: variants[index][key]} if key in variants[index] else {}
    return list(zip(labels, classes, strict=True))


def _format_label(label: Settings, omit: str = "") -> list[str]:
    return [f"{key}={value}" for key, value in label.items() if key != omit]
