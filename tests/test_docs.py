"""The manual's examples run, its links resolve, and its tables of settings match the constructors."""

import functools
import inspect
import re
import runpy

import pytest
import yaml
from harness import NO_EVALUATION, ROOT, IterationCallback, fit, run_cli
from manual_examples import run_page, write_example_files
from probe_envs import CUES, DelayedReward, get_optimal_action, make_first_observation

import fulmen
from fulmen.config.groups import list_options

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
EXTRA_OVERRIDES = {"algorithms.md": ["collector=local"]}  # the commands of ray.md start Ray
ALGORITHM_CLASSES = {
    "PPO": fulmen.PPO,
    "A2C": fulmen.A2C,
    "IMPALA": fulmen.IMPALA,
    "DQN": fulmen.DQN,
    "Rainbow": fulmen.Rainbow,
    "Ape-X": fulmen.ApeX,
    "R2D2": fulmen.R2D2,
    "SAC": fulmen.SAC,
    "TD3": fulmen.TD3,
}
ARGUMENTS_OUTSIDE_ALGO = {"spaces", "model", "seed", "compile", "threads"}

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def read_algorithm_section(title):
    return (DOCS / "algorithms.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def read_documented_defaults(title):
    """A variant's table lists only its changes, below a sentence that names the parent and the unused settings."""
    section, defaults = read_algorithm_section(title), {}
    if inheritance := re.search(r"has the settings and metrics of \[(\w+)\](.*?):\n", section, re.DOTALL):
        parent_title, exceptions = inheritance.groups()
        defaults = read_documented_defaults(parent_title)
        for name in re.findall(r"`algo\.(\w+)`", exceptions):
            del defaults[name]
    return defaults | dict(re.findall(r"^\| `algo\.(\w+)` \| `([^`]+)` \|", section, re.MULTILINE))


def format_default(value):
    if isinstance(value, functools.partial):
        arguments = ", ".join(f"{name}={argument}" for name, argument in value.keywords.items())
        return f"{value.func.__name__}({arguments})"
    return value.__name__ if isinstance(value, type) else yaml.safe_dump(value).splitlines()[0]


def load_guide_class(file_name, class_name):
    write_example_files(DOCS / "new-algorithm.md")
    return runpy.run_path(file_name)[class_name]


def make_probe_experience(buffer, total_steps, is_continuous):
    make_env = functools.partial(DelayedReward, continuous=is_continuous)
    return fulmen.Experience(make_env, buffer, total_steps=total_steps, evaluation=NO_EVALUATION)


@parametrize_pages
def test_examples_run(page):
    run_page(page, EXTRA_OVERRIDES.get(page.name, ()))


@parametrize_pages
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@parametrize_pages
def test_named_exports_exist(page):
    names = set(re.findall(r"(?<![\w/])fulmen\.(\w+)(?![\w.]*/)", page.read_text()))
    assert {name for name in names if not hasattr(fulmen, name)} == set()


def test_architecture_page_names_existing_files():
    paths = re.findall(r"`((?!tests/)[\w/]+\.py)`", (DOCS / "architecture.md").read_text())
    assert [path for path in paths if not (ROOT / "src" / "fulmen" / path).exists()] == []


def test_every_key_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    choices = [f"algo={name}" for name in list_options("algo")] + ["logger=wandb"]
    for choice in choices:
        for section, values in yaml.safe_load(run_cli("train", choice, "--cfg", "job").assert_success().stdout).items():
            keys = (
                [f"{section}.{key}" for key in values if key != "_target_"] if isinstance(values, dict) else [section]
            )
            assert [key for key in keys if not re.search(f"`{key}[`=]", manual)] == []


def test_every_algorithm_has_a_section_with_its_command():
    sections = "".join(map(read_algorithm_section, ALGORITHM_CLASSES))
    assert sorted(re.findall(r"^python train.py algo=(\w+)", sections, re.MULTILINE)) == list_options("algo")


@pytest.mark.parametrize("title", ALGORITHM_CLASSES)
def test_settings_table_matches_constructor(title):
    parameters = inspect.signature(ALGORITHM_CLASSES[title]).parameters
    expected = {name: format_default(parameters[name].default) for name in parameters.keys() - ARGUMENTS_OUTSIDE_ALGO}
    assert read_documented_defaults(title) == expected


def test_guide_on_policy_algorithm_learns_optimal_policy():
    experience = make_probe_experience(fulmen.GAEBuffer(16), total_steps=1536, is_continuous=False)
    awr = load_guide_class("awr.py", "AWR")(experience.spaces, lr=3e-3)
    fit(awr, experience)
    for cue in CUES:
        assert awr.policy.act(make_first_observation(cue))[0] == get_optimal_action(cue)


def test_guide_off_policy_algorithm_learns_optimal_policy():
    experience = make_probe_experience(fulmen.PrioritizedBuffer(1000), total_steps=900, is_continuous=True)
    settings = {"lr": 3e-3, "tau": 0.1, "batch_size": 64, "warmup_steps": 400}
    ddpg = load_guide_class("ddpg.py", "DDPG")(experience.spaces, fulmen.Model(hidden_sizes=(32, 32)), **settings)
    fit(ddpg, experience)
    for cue in CUES:
        assert ddpg.policy.act(make_first_observation(cue))[0].item() == pytest.approx(get_optimal_action(cue), abs=0.3)


def test_guide_auxiliary_loss_trains_its_module():
    experience = make_probe_experience(fulmen.GAEBuffer(16), total_steps=512, is_continuous=True)
    ppo = load_guide_class("auxiliary_ppo.py", "RewardPredictionPPO")(experience.spaces, lr=0.01)
    errors = []
    fit(ppo, experience, IterationCallback(lambda *_: errors.append(ppo.trainer.callback_metrics["loss/reward"])))
    assert errors[-1] < 0.2 * errors[0]
