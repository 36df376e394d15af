"""`metrics.csv`: one row per log point, which a resumed run continues."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, override

from pytorch_lightning import LightningModule
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only
from torch import nn

from fulmen.analysis.runs import METRICS_FILE, read_rows
from fulmen.callbacks.run_recorder import RunRecorder, create_recorder
from fulmen.runtime.files import write_text

_FIRST_COLUMNS = ["env_steps", "elapsed_seconds", "episode/return", "episode/length", "eval/return"]


class MetricsFile(Logger):
    """Writes the metrics to the CSV file `path`.

    If the file is called `metrics.csv`, its directory becomes a run directory like those of the command line: it also
    gets `config.yaml`, `summary.json` and `curve.png`, unless `write_run_files` is false.

    Of the rows already in the file, those up to `keep_steps` are kept. By default, those before the first new row are.
    """

    def __init__(
        self, path: str | os.PathLike[str], keep_steps: int | None = None, *, write_run_files: bool = True
    ) -> None:
        super().__init__()
        self.path = Path(path).expanduser()
        self.columns = list(_FIRST_COLUMNS)
        self._writes_run_files = write_run_files and self.path.name == METRICS_FILE
        self._recorder: RunRecorder | None = None
        self._last_steps = keep_steps
        self._has_written = False
        self._callback_metrics: dict[str, float] = {}

    @property
    @override
    def name(self) -> str:
        return "metrics"

    @property
    @override
    def version(self) -> str:
        return ""

    @override
    @rank_zero_only
    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass

    @override
    @rank_zero_only
    def log_graph(self, model: nn.Module, input_array: Any = None) -> None:
        """Lightning calls this at the start of `fit`. No other hook of a logger leads to the Trainer."""
        if self._writes_run_files:
            self._recorder = create_recorder(self.path.parent, cast(LightningModule, model).trainer)

    @override
    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" not in metrics:
            self._callback_metrics |= {key: float(value) for key, value in metrics.items() if key != "epoch"}
            return
        if self._recorder:
            self._recorder.record_start()
        is_next_row = self._has_written and metrics["env_steps"] != self._last_steps
        if is_next_row and metrics.keys() <= set(self.columns):
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(metrics)
        else:
            self._rewrite_file(metrics)
        self._has_written, self._last_steps = True, int(metrics["env_steps"])

    @override
    def finalize(self, status: str) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.record_end(has_failed=status != "success")
        self._has_written, self._last_steps = False, None  # another `fit` may start at any step

    def pop_metrics(self) -> dict[str, float]:
        """Return the latest values that callbacks have logged since the last call."""
        metrics, self._callback_metrics = self._callback_metrics, {}
        return metrics

    def _rewrite_file(self, metrics: Mapping[str, float]) -> None:
        """For the first row, a new column, or more values for the last row."""
        rows: list[dict[str, Any]] = read_rows(self.path) if self.path.exists() else []
        keep_steps = metrics["env_steps"] - 1 if self._last_steps is None else self._last_steps
        rows = [row for row in rows if int(row["env_steps"]) <= keep_steps]
        if rows and int(rows[-1]["env_steps"]) == metrics["env_steps"]:
            rows[-1].update(metrics)
        else:
            rows.append(dict(metrics))
        self.columns = list(dict.fromkeys([*self.columns, *(key for row in rows for key in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns)
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path, text.getvalue())
