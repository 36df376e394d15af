import ipaddress
import json
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import (
    Run,
    are_state_dicts_equal,
    find_leaked_processes,
    get_smoke_test_overrides,
    run_subprocess,
    start_training_process,
)
from toy_envs import SAVE_EACH_RANK, load_saved_ranks

import fulmen
from fulmen.distributed.cluster import use_private_environment
from fulmen.errors import UsageError


def test_a_private_cluster_uses_only_loopback_requires_a_token_and_exits_when_the_run_is_killed():
    child = start_training_process(
        *get_smoke_test_overrides("apex"),
        "total_steps=1e8",
        "compile=false",
        "log_every_steps=128",
        "collector.actors=1",
        "run_dir=run",
    )
    assert child.poll() is None, Path("log").read_text()
    descendants = psutil.Process(child.pid).children(recursive=True)
    sockets = [
        socket for process in descendants if process.status() != "zombie" for socket in process.net_connections()
    ]
    (gcs_environment,) = (process.environ() for process in descendants if process.name() == "gcs_server")
    has_bootstrap_config = Path(gcs_environment["HOME"], "ray_bootstrap_config.yaml").exists()
    scratch_mode = stat.S_IMODE(Path(gcs_environment["HOME"]).stat().st_mode)
    child.kill()
    child.wait()
    addresses = {
        ipaddress.ip_address(endpoint.ip.removeprefix("::ffff:"))
        for socket in sockets
        for endpoint in (socket.laddr, socket.raddr)
        if endpoint
    }
    assert addresses and all(address.is_loopback for address in addresses)
    assert has_bootstrap_config and (gcs_environment["RAY_AUTH_MODE"], gcs_environment["RAY_USAGE_STATS_ENABLED"]) == (
        "token",
        "0",
    )
    assert scratch_mode == 0o700
    assert not find_leaked_processes(child.pid)
    assert all(process.status() == "zombie" for process in psutil.wait_procs(descendants, 10)[1])


def wait_for_rows(child, row_count):
    deadline = time.monotonic() + 240
    while not (Path("run/metrics.csv").exists() and len(Run().rows) >= row_count):
        assert child.poll() is None and time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.1)


def test_a_run_under_uv_with_a_long_tmpdir_saves_its_replay_when_every_process_is_signalled():
    """One run checks several conditions, since starting Ray is most of its cost."""
    temp_directory = Path("a long temporary directory with spaces").absolute()
    temp_directory.mkdir()
    Path("project").mkdir()
    # Ray detects uv by an ancestor whose command line starts with `uv run`. Here that is a shell, with a script `run`.
    Path("project/run").write_text('cd ..; "$@"; exit $?\n')
    overrides = (
        *get_smoke_test_overrides("apex"),
        "total_steps=1e8",
        "compile=false",
        "log_every_steps=128",
        "collector.actors=1",
    )
    env_overrides = ("env=ray_envs:ProcessRecorder-v0", "env.wrappers=[ray_envs.RecordingWrapper]", "run_dir=run")
    with Path("log").open("w") as log:
        child = subprocess.Popen(
            ["uv", "run", sys.executable, "-P", "-m", "fulmen", "train", *overrides, *env_overrides],
            executable="/bin/sh",
            cwd="project",
            env=os.environ | {"TMPDIR": str(temp_directory), "UV_OFFLINE": "1"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        wait_for_rows(child, 1)
        (learner,) = psutil.Process(child.pid).children()
        ray_processes = learner.children(recursive=True)
        (actor,) = (process for process in ray_processes if process.cmdline()[0].startswith("ray::Actor"))
        for process in ray_processes:
            for signal_number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
                process.send_signal(signal_number)
        wait_for_rows(child, len(Run().rows) + 3)
        learner.terminate()
        assert child.wait(120) == 130, Path("log").read_text()
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)

    assert "died" not in Path("log").read_text()
    (replay_file,) = Run().read_checkpoint()["fulmen"]["replay_files"]
    assert Path("run/checkpoints", replay_file).stat().st_size > 0
    assert not find_leaked_processes(child.pid)
    record = json.loads(Path(f"process-{actor.pid}.json").read_text())
    assert record["homes"] == [str(Path.home())] * 2
    assert record["child_exit_codes"] == [-signal.SIGTERM] * 2


def test_ray_is_refused_on_windows(monkeypatch):
    experience = fulmen.Experience("CartPole-v1", fulmen.ReplayBuffer(100), collector=fulmen.RayCollector())
    with monkeypatch.context() as patches, pytest.raises(UsageError, match=r"Windows.*collector=local"):
        patches.setattr(sys, "platform", "win32")
        experience.allocate_buffer(state_size=0)


def test_two_ranks_with_ray_collection_stay_identical():
    child = start_training_process(
        *get_smoke_test_overrides("apex"),
        "total_steps=1024",
        "collector.actors=1",
        "trainer.devices=2",
        SAVE_EACH_RANK,
        "run_dir=run",
    )
    assert child.wait(120) == 0, Path("log").read_text()
    assert are_state_dicts_equal(*(rank["weights"] for rank in load_saved_ranks()))
    assert not find_leaked_processes(child.pid) and "Warning" not in Path("log").read_text()


TWO_NODE_SCRIPT = """
import sys
from pathlib import Path
from pytorch_lightning import Callback
from ray.cluster_utils import Cluster
import ray
from fulmen.cli.main import main

cluster = Cluster()
cluster.add_node(num_cpus=2, include_dashboard=False, node_ip_address="127.0.0.1")
second_node = cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1")


def get_node_id(actor):
    return ray.get_runtime_context().get_node_id()


class RemoveSecondNode(Callback):
    def on_train_batch_end(self, trainer, algorithm, *_):
        slots = algorithm.trainer.datamodule.source.pool.slots
        if not Path("removed_actor_count").exists():
            nodes = ray.get([slot.actor.__ray_call__.remote(get_node_id) for slot in slots])
            Path("removed_actor_count").write_text(str(nodes.count(second_node.node_id)))
            cluster.remove_node(second_node, allow_graceful=False)
        if all(slot.start_count == 1 or slot.consecutive_deaths for slot in slots):
            return
        trainer.should_stop = True  # a restarted actor has delivered


try:
    callback_override = "callbacks.remove_node._target_=__main__.RemoveSecondNode"
    main(["train", f"collector.address={cluster.address}", callback_override, *sys.argv[1:]])
finally:
    cluster.shutdown()
"""


def test_training_on_two_nodes_survives_the_loss_of_a_node_with_an_actor():
    Path("user_envs.py").write_text("import gymnasium, toy_envs\ngymnasium.register('User-v0', toy_envs.Counter)\n")
    Path("script.py").write_text(TWO_NODE_SCRIPT)
    settings = ("env=user_envs:User-v0", "total_steps=1e7", "compile=false", "collector.actor_cpus=1", "run_dir=run")
    with use_private_environment() as scratch_directory:
        result = run_subprocess(
            sys.executable,
            "script.py",
            *get_smoke_test_overrides("apex"),
            *settings,
            env=os.environ | {"RAY_TMPDIR": str(scratch_directory)},
        ).assert_success()
    assert Path("removed_actor_count").read_text() == "1" and "is being restarted" in result.stderr
    assert Run().summary["status"] == "finished"
