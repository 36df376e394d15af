"""Weights & Biases, against env steps. It never prompts, and `init` and `finish` have timeouts."""

import contextlib
import json
import logging
import os
import secrets
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, override

from pytorch_lightning.loggers import WandbLogger

from fulmen.callbacks.summary import RunStatus, RunSummary
from fulmen.runtime.files import write_text
from fulmen.settings import Names, validate_arguments

log = logging.getLogger(__name__)

_INIT_TIMEOUT_SECONDS = 30
_FINISH_TIMEOUT_SECONDS = 60
# The environment variable for each argument of `wandb.init` that identifies or labels a run.
_VARIABLES = {
    "id": "WANDB_RUN_ID",
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "name": "WANDB_NAME",
    "group": "WANDB_RUN_GROUP",
    "tags": "WANDB_TAGS",
}


class WandbRun(WandbLogger):
    """One W&B run per run directory, which keeps the run's id, project and labels so that a resume continues it."""

    @validate_arguments
    def __init__(
        self,
        run_directory: Path,
        config: dict[str, Any],
        *,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Names = (),
        log_model: bool = False,
        offline: bool = False,
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        self._run_directory, self._directory = run_directory, run_directory / "wandb"
        self._uploads_checkpoint = log_model
        self._directory.mkdir(exist_ok=True)
        # Offline, W&B would number a resumed run's rows from 0 again, and drop them as duplicates when syncing.
        self._row_file, self._delivered_file = self._directory / "rows.txt", self._directory / "delivered.txt"
        self._row_file.touch()
        self._row_count = self._row_file.stat().st_size
        self._has_failed = False

        arguments = {"project": project, "entity": entity, "name": name, "group": group, "tags": tags}
        identity = self._choose_identity(arguments)
        run = self._start_run(identity, offline)
        if not run.disabled:
            identity |= {"entity": run.entity or identity.get("entity")}
            write_text(self._directory / "run.json", json.dumps(identity))
            write_text(self._directory / "id.txt", run.id)
            log.info(f"W&B is offline. To upload: {self._format_sync_command()}" if run.offline else f"W&B: {run.url}")
        run.config.update(config, allow_val_change=True)
        run.define_metric("env_steps")
        run.define_metric("*", step_metric="env_steps")
        super().__init__(experiment=run, save_dir=run_directory)

    def _choose_identity(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """By increasing precedence: defaults, W&B's settings files, its variables, the run directory, `arguments`."""
        import wandb

        settings, directory = wandb.setup().settings, self._run_directory.resolve()
        name = f"{directory.parent.name}/{directory.name}" if directory.name.isdigit() else directory.name
        defaults = {"id": secrets.token_hex(6), "project": "fulmen", "name": name}
        variables: dict[str, Any] = {key: os.environ.get(variable) for key, variable in _VARIABLES.items()}
        variables["tags"] = [tag.strip() for tag in (variables["tags"] or "").split(",") if tag.strip()]
        saved: dict[str, Any] = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            saved |= json.loads((self._directory / "run.json").read_bytes())
        with contextlib.suppress(FileNotFoundError):
            saved["id"] = (self._directory / "id.txt").read_text("utf-8").strip()
        sources = (defaults, {"project": settings.project, "entity": settings.entity}, variables, saved, arguments)
        return {key: value for source in sources for key, value in source.items() if value and key in _VARIABLES}

    def _start_run(self, identity: dict[str, Any], offline: bool) -> Any:
        import wandb

        session = wandb.setup().settings
        arguments = dict(identity)
        if session.sweep_id:  # under `wandb agent`, `init` ignores these three arguments and takes the session's
            session.run_id, session.project = arguments.pop("id"), arguments.pop("project")
            session.entity = arguments.pop("entity", None)

        def init_run(mode: Any) -> Any:
            settings = wandb.Settings(
                init_timeout=_INIT_TIMEOUT_SECONDS,
                finish_timeout=_FINISH_TIMEOUT_SECONDS,
                finish_timeout_raises=True,
                console="off",
                x_disable_stats=mode != "online",
            )
            resume: Any = "allow" if mode == "online" else None
            directory = self._run_directory.resolve()  # W&B's service may outlive a pinned path
            return wandb.init(
                dir=directory, resume=resume, mode=mode, reinit="create_new", settings=settings, **arguments
            )

        mode = "offline" if offline else os.environ.get("WANDB_MODE") or session.mode  # `wandb offline` sets this
        try:
            return init_run("offline" if mode == "online" and not wandb.login(prompt=False, verify=False) else mode)
        except wandb.errors.Error as error:
            log.warning(f"W&B cannot be reached, so it logs offline: {str(error).splitlines()[0]}")
            return init_run("offline")

    def _format_sync_command(self, pattern: str = "offline-run-*") -> str:
        return f"wandb sync {shlex.quote(str(self._directory.resolve()))}/{pattern}"

    def log_missing_rows(self, rows: Iterable[Mapping[str, str]], up_to_steps: int) -> None:
        """Log the rows of `metrics.csv` that W&B may not have: it holds rows in memory, where a kill loses them."""
        delivered_steps = int(self._delivered_file.read_text() or 0) if self._delivered_file.exists() else 0
        delivered_steps = max(
            delivered_steps, self.experiment.summary.get("env_steps", 0) if self.experiment.resumed else 0
        )
        for row in rows:
            if delivered_steps < int(row["env_steps"]) <= up_to_steps:
                self.log_metrics({key: float(value) for key, value in row.items() if value})

    @override
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" not in metrics or self._has_failed:
            return
        try:
            with self._row_file.open("ab") as row_file:
                row_file.write(b".")
            self.experiment.log(dict(metrics), step=self._row_count, commit=True)
            self._row_count += 1
        except Exception as error:  # such as the death of W&B's service process
            self._has_failed = True
            log.warning(f"Training continues without W&B, which has failed: {error!r}. A resume logs the missing rows.")

    def finish_run(self, summary: RunSummary, checkpoint_path: Path) -> None:
        """Lightning never finishes a run, which would merge the jobs of a sweep."""
        if self._has_failed:
            return
        run = self.experiment
        sync_command = self._format_sync_command(shlex.quote(Path(run.dir).parent.name))
        try:
            run.summary.update(summary.to_dict())
            if self._uploads_checkpoint and checkpoint_path.exists():
                run.log_artifact(str(checkpoint_path), name=f"model-{run.id}", type="model")
            run.finish(exit_code=0 if summary.status is RunStatus.FINISHED else 1)
        except TimeoutError:
            log.warning(f"The W&B upload timed out after {_FINISH_TIMEOUT_SECONDS} s. To complete it: {sync_command}")
        except Exception as error:
            log.warning(f"W&B could not finish the run: {error!r}. To upload what it has written: {sync_command}")
        else:
            if summary.env_steps and not run.disabled:
                write_text(self._delivered_file, str(summary.env_steps))
