import csv
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from harness import ROLLOUT_SMOKE_TEST, ROOT, run_cli, run_subprocess, train

from fulmen.analysis.caveats import list_caveats
from fulmen.analysis.comparison import Metric, compare_runs
from fulmen.analysis.records import find_runs


def write_run(name, seed, score, status="finished", env="Some-v0", kwargs=None, **settings):
    run_directory = Path("runs", name)
    run_directory.mkdir(parents=True)
    config = {"seed": seed, "run_dir": str(run_directory), "algo": {"_target_": "fulmen.PPO"}, **settings}
    (run_directory / "config.yaml").write_text(yaml.safe_dump(config | {"env": {"id": env, "kwargs": kwargs or {}}}))
    (run_directory / "metrics.csv").write_text(
        f"env_steps,elapsed_seconds,episode/return\n1,1,0\n2,2,\n3,3,{score or 5}\n"
    )
    if status:
        (run_directory / "summary.json").write_text(json.dumps({"status": status, "eval_return_mean": score}))


def write_evaluated_run(name, seed, evaluations, columns=None, **settings):
    """`evaluations` maps env steps to evaluation returns, and `columns` has further metrics, equal in all rows."""
    steps, columns = max(evaluations), columns or {}
    write_run(name, seed, evaluations[steps], **{"total_steps": steps} | settings)
    rows = [["env_steps", "elapsed_seconds", "episode/return", "eval/return", *columns]]
    rows += [[row_steps, row_steps, 0, score, *columns.values()] for row_steps, score in evaluations.items()]
    Path("runs", name, "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def compare_directory(directory="runs"):
    return compare_runs(find_runs([Path(directory)]))


def get_group_members(directory="runs"):
    groups = [group for task in compare_directory(directory) for group in task.groups]
    return sorted([run.directory.name for run in group.runs] for group in groups)


def read_report_table(name):
    with Path("report", f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def test_sweep_is_grouped_by_the_settings_that_differ():
    run_cli("train", "-m", *ROLLOUT_SMOKE_TEST, "algo=ppo,a2c", "seed=1,2", "run_dir=sweep").assert_success()
    assert "algo=a2c" in run_cli("report", "sweep", "sweep/0").assert_success().stdout
    assert sorted((row["group"], row["seeds"]) for row in read_report_table("scores")) == [
        ("algo=a2c", "2"),
        ("algo=ppo", "2"),
    ]
    assert Path("report/CartPole-v1.pdf").read_bytes().startswith(b"%PDF")
    page = Path("report/report.html").read_text()
    page_without_images, image_count = re.subn(r'src="data:image/png;base64,[^"]+"', "", page)
    assert image_count == 1 and "http" not in page_without_images


def test_unusable_runs_are_listed_and_each_env_is_a_separate_task():
    for seed, score in enumerate([1, 2, 3, 100]):
        write_run(f"a{seed}", seed, score)
    write_run("again", 0, 50)
    write_run("wandb", 0, 2, total_steps=9)
    write_run("failed", 5, 50, "failed")
    write_run("killed", 6, 50, None)
    write_run("garbled", 7, 50)
    Path("runs/garbled/summary.json").write_text("{")
    write_run("bigger", 0, 1000, kwargs={"size": 9})
    write_run("../elsewhere", 0, None, env="Other-v0")
    Path("runs/linked").symlink_to(Path("elsewhere").resolve())
    output = run_cli("report", "runs").assert_success().stdout
    scores = [(row["env"], row["seeds"], row["iqm"], bool(row["low"])) for row in read_report_table("scores")]
    assert scores == [
        ("Other-v0", "1", "5.0", False),
        ("Some-v0", "4", "2.5", True),
        ("Some-v0", "1", "2.0", False),
        ("Some-v0 env.kwargs.size=9", "1", "1000.0", False),
    ]
    assert [(row["probability"], row["low"]) for row in read_report_table("improvement")] == [("0.625", "")]
    left_out = {Path(row["run"]).name: row["left_out"] for row in read_report_table("runs") if row["left_out"]}
    assert left_out == {
        "again": "duplicate of runs/a0",
        "failed": "failed",
        "killed": "unfinished",
        "garbled": "unreadable",
    }
    assert all(name in output and name in Path("report/report.html").read_text() for name in left_out)


def test_unequal_budgets_are_shown_and_compared_at_the_smaller_one():
    for seed in range(2):
        write_evaluated_run(f"short{seed}", seed, {500: 10, 1000: 30 + seed}, algo={"_target_": "fulmen.DQN"})
        write_evaluated_run(f"long{seed}", seed, {1024: 20 + seed, 10_000: 100})
    output = run_cli("report", "runs").assert_success().stdout
    columns = ("group", "iqm", "steps", "final_steps", "final_iqm")
    assert [tuple(map(row.get, columns)) for row in read_report_table("scores")] == [
        ("algo=dqn", "30.5", "1000", "1000", "30.5"),
        ("algo=ppo", "20.5", "1000", "10000", "100.0"),
    ]
    (improvement,) = read_report_table("improvement")
    assert (improvement["group"], improvement["probability"], improvement["steps"]) == ("algo=dqn", "1.0", "1000")
    for text in (output, Path("report/report.html").read_text()):
        assert "10,000" in text and "scored at 1,000 steps, part of the way through any schedule: algo=ppo" in text


def write_runs_with_success_rates():
    """PPO has the higher return, and DQN the higher success rate."""
    for seed in range(2):
        for name, score, rate in (("PPO", 100, 0.25), ("DQN", 1, 0.75)):
            columns, algo = {"eval/info/is_success": rate + seed / 8}, {"_target_": f"fulmen.{name}"}
            write_evaluated_run(f"{name}{seed}", seed, {50: 0, 100: score}, columns, algo=algo)


@pytest.mark.parametrize("is_lower_better", [False, True])
def test_metric_replaces_the_return_in_scores_and_ranking(is_lower_better):
    write_runs_with_success_rates()
    write_evaluated_run("unlogged", 2, {100: 1})
    write_evaluated_run("nan", 3, {100: 1}, {"eval/info/is_success": "nan"})
    options = ["--metric", "eval/info/is_success", *["--lower-is-better"] * is_lower_better]
    output = run_cli("report", "runs", *options).assert_success().stdout

    expected = [("algo=dqn", "0.8125"), ("algo=ppo", "0.3125")][:: -1 if is_lower_better else 1]
    label = "final eval/info/is_success" + " (lower is better)" * is_lower_better
    assert [(row["group"], row["iqm"]) for row in read_report_table("scores")] == expected
    (improvement,) = read_report_table("improvement")
    assert (improvement["metric"], improvement["group"], improvement["probability"]) == (label, expected[0][0], "1.0")
    assert label in output and label in Path("report/report.html").read_text()
    assert {Path(row["run"]).name: row["left_out"] for row in read_report_table("runs") if row["left_out"]} == {
        "nan": "eval/info/is_success is not finite",
        "unlogged": "did not log eval/info/is_success",
    }


def test_training_metric_is_averaged_over_the_last_tenth():
    write_run("a", 0, 1)
    rows = "env_steps,elapsed_seconds,episode/info/cost\n10,1,100\n95,2,3\n100,3,5\n"
    Path("runs/a/metrics.csv").write_text(rows)
    (task,) = compare_runs(find_runs([Path("runs")]), Metric("episode/info/cost"))
    assert (task.score_label, task.groups[0].score.value) == ("episode/info/cost, last tenth", 4)


@pytest.mark.parametrize(
    ("metric", "hint"),
    [
        ("is_success", "Did you mean eval/info/is_success?"),
        ("eval/retrun", "Did you mean eval/return?"),
        ("eval/info/cost", "env.log_info=[cost]"),
        ("xyz", "Choose from: elapsed_seconds, env_steps, episode/return, eval/info/is_success, eval/return."),
    ],
)
def test_unknown_metric_is_refused_with_a_hint(metric, hint):
    write_runs_with_success_rates()
    run_cli("report", "runs", "--metric", metric).assert_usage_error(f"--metric {metric} is not a column", hint)
    assert not Path("report").exists()


def test_success_rate_of_a_trained_run_is_reported():
    train(*ROLLOUT_SMOKE_TEST, "total_steps=256", "env=toy_envs:Counter-v0", "env.log_info=is_success")
    run_cli("report", "run", "--metric", "eval/info/is_success").assert_success()
    assert [row["iqm"] for row in read_report_table("scores")] == ["1.0"]


def test_a_score_between_two_evaluations_is_interpolated():
    write_evaluated_run("short", 0, {1500: 1})
    write_evaluated_run("long", 0, {1000: 10, 3000: 50})
    (task,) = compare_directory()
    assert (task.steps, [group.score.value for group in task.groups]) == (1500, [20, 1])


def test_a_run_that_ends_before_the_first_evaluation_of_others_is_a_separate_task():
    write_evaluated_run("smoke", 0, {10: 1})
    write_evaluated_run("long", 0, {1000: 10, 3000: 50})
    long_task, smoke_task = tasks = compare_directory()
    assert (long_task.steps, long_task.groups[0].score.value, smoke_task.steps) == (3000, 50, 10)
    assert ["Set apart" in "".join(list_caveats(task, tasks)) for task in tasks] == [False, True]


def test_seeds_stopped_by_time_are_compared_at_equal_steps_and_those_stopped_by_return_at_their_budget():
    for name, stop in (("time", {"minutes": 1}), ("return", {"eval_return": 9})):
        write_evaluated_run(f"{name}/0", 0, {100: 9}, total_steps=1000, stop=stop)
        write_evaluated_run(f"{name}/1", 1, {100: 1, 200: 11}, total_steps=1000, stop=stop)
    tasks = [*compare_directory("runs/time"), *compare_directory("runs/return")]
    assert [(task.steps, task.groups[0].scores.tolist()) for task in tasks] == [(100, [9, 1]), (1000, [9, 11])]


def test_a_run_without_evaluation_is_named_and_changes_no_other_score():
    for seed in range(3):
        write_evaluated_run(str(seed), seed, {100: 10 + seed})
    run_cli("report", "runs").assert_success()
    expected_rows = read_report_table("scores")
    write_run("unevaluated", 3, None, total_steps=100)
    output = run_cli("report", "runs").assert_success().stdout
    *evaluated_rows, unevaluated_row = read_report_table("scores")
    assert evaluated_rows == expected_rows
    assert (unevaluated_row["metric"], unevaluated_row["iqm"]) == ("training return, last tenth", "5.0")
    assert "training return: runs/unevaluated\n" in output


def test_different_evaluation_settings_are_named_and_never_ranked_together():
    write_evaluated_run("heavy", 0, {100: -42}, eval={"env_kwargs": {"g": 20}})
    assert [task.name for task in compare_directory()] == ["Some-v0 eval.env_kwargs.g=20"]
    write_evaluated_run("plain", 0, {100: -7})
    write_evaluated_run("options", 0, {100: -8}, eval={"reset_options": {"x": 1}})
    write_evaluated_run("sampled", 0, {100: -9}, eval={"deterministic": False})
    suffixes = ["", " eval.deterministic=False", " eval.env_kwargs.g=20", " eval.reset_options.x=1"]
    assert [(task.name, task.improvements) for task in compare_directory()] == [
        (f"Some-v0{suffix}", []) for suffix in suffixes
    ]


@pytest.mark.parametrize(
    ("length", "new_columns", "expected_groups"),
    [
        (50, {"eval/cut_fraction": 0}, [["new", "old"]]),
        (500, {}, [["new", "old"]]),  # the env has a time limit of its own
        (1000, {"eval/cut_fraction": 0}, [["new"], ["old"]]),
    ],
)
def test_episode_limits_separate_runs_only_if_one_may_have_been_reached(length, new_columns, expected_groups):
    old_settings, new_settings = ({"max_episode_steps": limit, "episodes": 10} for limit in (1000, None))
    write_evaluated_run("old", 0, {100: 1}, {"eval/length": length}, eval=old_settings)
    write_evaluated_run("new", 1, {100: 1}, {"eval/length": length} | new_columns, eval=new_settings)
    assert get_group_members() == expected_groups
    tasks = compare_directory()
    caveats = [caveat for task in tasks for caveat in list_caveats(task, tasks) if "were cut" in caveat]
    assert [caveat.rpartition(": ")[2] for caveat in caveats] == (["runs/old"] if length == 1000 else [])


def test_a_run_with_a_normalizing_wrapper_gets_a_caveat():
    write_run("a", 0, 1)
    path = Path("runs/a/config.yaml")
    env = {"id": "Some-v0", "wrappers": [{"_target_": "gymnasium.wrappers.NormalizeObservation"}]}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"env": env}))
    assert list_caveats(*(tasks := compare_directory()), tasks)[-1].endswith("statistics were not kept: runs/a")


def test_each_caveat_names_only_what_it_concerns():
    for seed in range(10):
        columns, evaluation = {"eval/cut_fraction": int(seed == 3)}, {"seed": int(seed == 4)}
        write_evaluated_run(f"many{seed}", seed, {100: 1}, columns, eval=evaluation, size="many")
    assert len(list_caveats(*(tasks := compare_directory()), tasks)) == 2
    for name, seed in (("few", 0), ("few", 1), ("one", 0)):
        write_evaluated_run(f"{name}{seed}", seed, {100: 1}, eval={"seed": 0}, size=name)
    caveats = list_caveats(*(tasks := compare_directory()), tasks)
    expected = {"narrow": "size=few", "no interval": "size=one", "cut": "runs/many3", "eval.seed": "runs/many4"}
    for caveat, (phrase, names) in zip(caveats, expected.items(), strict=True):
        assert phrase in caveat and caveat.endswith(f": {names}")


def test_seeds_fine_tuned_from_their_own_parents_form_one_group_for_each_kind_of_parent():
    for index, (size, seed) in enumerate([(8, 0), (8, 1), (64, 0), (64, 1)]):
        write_run(f"../parents/{index}", seed, 1, size=size)
        write_run(f"last{index}", 0, 1, init_from=f"parents/{index}")
    for seed in range(2):
        write_run(f"best{seed}", seed, 1, init_from=f"parents/{seed}/checkpoints/best.ckpt")
        write_run(f"deleted{seed}", seed, 1, init_from=f"deleted/{seed}")
        write_run(f"scratch{seed}", seed, 1, init_from=None)
    expected_groups = [
        ["best0", "best1"],
        ["deleted0", "deleted1"],
        ["last0", "last1"],
        ["last2", "last3"],
        ["scratch0", "scratch1"],
    ]
    assert get_group_members() == expected_groups
    os.chdir("runs")
    assert get_group_members(".") == expected_groups
    caveats = list_caveats(*(tasks := compare_directory(".")), tasks)
    assert any(caveat.endswith("cannot be read: init_from=deleted/0 and 1 more") for caveat in caveats)


def test_parents_with_several_seeds_each_are_compared():
    for parent in "ab":
        for seed in range(2):
            write_run(f"{parent}{seed}", seed, 1, init_from=f"parents/{parent}")
    assert get_group_members() == [["a0", "a1"], ["b0", "b1"]]


def test_a_format_1_run_is_ranked_with_a_new_one_and_its_seeds_stay_one_group():
    for seed in (1, 2):
        path = Path(shutil.copytree(ROOT / "tests/released/format-1/dqn", f"runs/old{seed}"), "config.yaml")
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"seed": seed}))
    train(*ROLLOUT_SMOKE_TEST, "compile=false", run_directory="runs/new")
    (task,) = compare_directory()
    assert {group.label: len(group.runs) for group in task.groups} == {"algo=dqn": 2, "algo=ppo": 1}


def test_a_config_is_read_as_data(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    write_run("reference", 0, 1, eval={"env_kwargs": {"key": "${oc.env:SECRET}"}})
    for name, text in {"tag": "env: !!python/object/apply:os.mkdir [created]", "cycle": "&a {env: *a}"}.items():
        write_run(name, 0, 1)
        Path("runs", name, "config.yaml").write_text(text)
    runs = find_runs([Path("runs")])
    assert [task.name for task in compare_runs(runs)] == ["Some-v0 eval.env_kwargs.key=${oc.env:SECRET}"]
    assert [run.problem for run in runs] == ["unreadable", "unreadable", ""] and not Path("created").exists()


def test_control_characters_and_undecodable_names_are_replaced():
    write_run("a", 0, None, env="\x1b[2J\x9b\u74b0\u5883")
    Path("runs/a").rename(os.fsdecode(b"runs/<i>\xff"))
    result = run_cli("report", "runs").assert_success()
    page = Path("report/report.html").read_text()
    assert result.stdout.startswith("?[2J?\u74b0\u5883: ") and result.stderr == ""
    assert "runs/&lt;i&gt;?" in page and "\x1b" not in page


def test_symlinks_in_the_output_directory_are_replaced_and_not_followed():
    write_run("a", 0, 1)
    Path("report").mkdir()
    Path("notes.txt").write_text("mine")
    for name in ("report.html", "scores.csv", "Some-v0.png"):
        Path("report", name).symlink_to("../notes.txt")
    run_cli("report", "runs").assert_success()
    assert Path("notes.txt").read_bytes() == b"mine"


def test_an_unwritable_output_directory_names_the_cause():
    write_run("a", 0, 1)
    Path("file").touch()
    run_cli("report", "runs", "--out", "file/report").assert_usage_error("file is not a directory")


def test_markup_and_formulas_in_names_are_escaped():
    write_run("a", 0, -1, env="=cmd|<script>$\\x$/../..", preset="x", note="<b>")
    write_run("b", 0, -2, env="=cmd|<script>$\\x$/../..", note="$\\y$")
    run_cli("report", "runs").assert_success()
    page = Path("report/report.html").read_text()
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page
    assert [(row["env"][:2], row["iqm"]) for row in read_report_table("scores")] == [("'=", "-1.0"), ("'=", "-2.0")]
    assert len(list(Path("report").glob("*.png"))) == 1


def test_directory_without_runs_is_refused():
    Path("empty").mkdir()
    run_cli("report", "empty").assert_usage_error("no runs")
    run_cli("report", "nowhere").assert_usage_error("not a directory")


def test_help_fits_80_by_24_and_neither_help_nor_report_imports_pytorch():
    write_run("a", 0, 1)
    script = "import sys; sys.modules['torch'] = None; from fulmen.cli.main import main; main()"
    for arguments in (["--help"], ["train", "--help"]):
        lines = run_subprocess(sys.executable, "-c", script, *arguments).assert_success().stdout.splitlines()
        assert len(lines) <= 24 and max(map(len, lines)) <= 80
        assert all(word in "".join(lines) for word in ("rainbow", "prioritized", "Examples"))
    assert run_subprocess(sys.executable, "-c", script, "--version").assert_success().stdout.startswith("fulmen 0.")
    run_subprocess(sys.executable, "-c", script, "report", "runs").assert_success()
