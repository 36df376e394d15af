import gzip
import http.server
import json
import shlex
import threading
from pathlib import Path

import pytest
import wandb
import yaml
from harness import ROLLOUT_SMOKE_TEST, Run, extract_wandb_history, read_wandb_records, run_cli, train

from fulmen.callbacks import wandb_logger

SMALL = (*ROLLOUT_SMOKE_TEST, "total_steps=64", "env.num_envs=2", "eval.episodes=1", "compile=false", "logger=wandb")


@pytest.fixture(autouse=True)
def reset_wandb_session():
    """W&B reads its environment variables once per session."""
    wandb.teardown()
    yield
    wandb.teardown()


def read_run_records(run_directory="run"):
    return [record.run for record in read_wandb_records(run_directory) if record.HasField("run")]


def get_identity(run):
    return run.run_id, run.entity, run.project, run.display_name, run.run_group, tuple(run.tags)


def test_variables_label_the_run_and_a_resume_without_them_continues_it(monkeypatch):
    variables = {"RUN_ID": "id1", "ENTITY": "lab", "PROJECT": "p", "NAME": "n", "RUN_GROUP": "g", "TAGS": "a,b"}
    with monkeypatch.context() as patch:
        for name, value in (variables | {"NOTES": "note", "JOB_TYPE": "ablation"}).items():
            patch.setenv(f"WANDB_{name}", value)
        train(*SMALL)
        first_record = read_run_records()[0]
    assert (first_record.notes, first_record.job_type) == ("note", "ablation")
    run_cli("train", "resume=run", "total_steps=128").assert_success()
    assert set(map(get_identity, read_run_records())) == {("id1", "lab", "p", "n", "g", ("a", "b"))}


def test_logger_keys_override_variables_and_sweep_jobs_are_separate_runs(monkeypatch):
    for name in ("RUN_ID", "PROJECT", "RUN_GROUP"):
        monkeypatch.setenv(f"WANDB_{name}", "variable")
    run_cli("train", "-m", *SMALL, "logger.project=key", "seed=1,2", "run_dir=sweep").assert_success()
    runs = [read_run_records(f"sweep/{index}")[0] for index in range(2)]
    assert [(run.project, run.run_group, run.display_name) for run in runs] == [
        ("key", "variable", "sweep/0"),
        ("key", "variable", "sweep/1"),
    ]
    assert runs[0].run_id != runs[1].run_id


@pytest.mark.parametrize("resumes_under_agent", [False, True])
def test_a_run_of_wandb_agent_stays_one_run_across_a_resume(resumes_under_agent, monkeypatch):
    Path("parameters.yaml").write_text(yaml.safe_dump({"wandb_version": 1, "algo.lr": {"value": 0.002}}))
    variables = {"SWEEP_ID": "sweep1", "RUN_ID": "agent1", "PROJECT": "tuning", "SWEEP_PARAM_PATH": "parameters.yaml"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert train(*SMALL, "--algo.lr=0.002").config["algo"]["lr"] == 0.002
    assert read_run_records()[0].sweep_id == "sweep1"

    monkeypatch.setenv("WANDB_RUN_ID", "agent2")
    if not resumes_under_agent:
        for name in variables:
            monkeypatch.delenv(f"WANDB_{name}")
    run_cli("train", "resume=run", "total_steps=128").assert_success()
    assert {(run.run_id, run.project) for run in read_run_records()} == {("agent1", "tuning")}


def test_training_continues_when_wandb_fails_and_a_resume_logs_the_missing_rows(monkeypatch):
    def raise_broken_pipe(*_, **__):
        raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr(wandb.Run, "log", raise_broken_pipe)
        assert "continues without W&B" in run_cli("train", *SMALL, "run_dir=run").assert_success().stderr
    wandb.teardown()
    run_cli("train", "resume=run", "total_steps=128").assert_success()
    assert (
        [row["env_steps"] for row in extract_wandb_history(read_wandb_records("run"))]
        == Run().read_column("env_steps")
        == [64, 128]
    )


class StalledUploadHandler(http.server.BaseHTTPRequestHandler):
    """A W&B server that creates runs, and answers every upload with 503."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        data, is_upload = {}, True
        if self.path == "/graphql":
            request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
            is_upload = "createRunFiles" in request["query"]
            if "upsertBucket" in request["query"]:
                project = {"id": "1", "name": "fulmen", "entity": {"id": "1", "name": "lab"}}
                bucket = {"id": "1", "name": request["variables"]["name"], "displayName": "run", "project": project}
                data = {"upsertBucket": {"bucket": bucket, "inserted": True}}
            elif "viewer" in request["query"]:
                data = {"viewer": {"id": "1", "entity": "lab", "username": "user", "flags": "{}"}}
        response = json.dumps({"data": data}).encode()
        self.send_response(503 if is_upload else 200)
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *_):
        pass


def test_an_upload_that_times_out_is_not_marked_as_delivered(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StalledUploadHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(wandb_logger, "_FINISH_TIMEOUT_SECONDS", 1)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        result = run_cli("train", *SMALL, "run_dir=my run").assert_success()
        wandb.teardown()
        server.shutdown()
    (command,) = (line.partition("To complete it: ")[2] for line in result.stderr.splitlines() if "timed out" in line)
    program, subcommand, directory = shlex.split(command)
    assert (program, subcommand) == ("wandb", "sync") and list(Path(directory).glob("*.wandb"))

    monkeypatch.setenv("WANDB_MODE", "offline")
    run_cli("train", "resume=my run", "total_steps=128").assert_success()
    assert [row["env_steps"] for row in extract_wandb_history(read_wandb_records("my run"))] == [64, 128]
