"""Reading the text files of a run directory. This needs no PyTorch."""

import csv
from pathlib import Path

import numpy as np

from fulmen.errors import UsageError

CONFIG_FILE, METRICS_FILE, SUMMARY_FILE, CURVE_FILE = "config.yaml", "metrics.csv", "summary.json", "curve.png"
TRAINING_RETURN, EVALUATION_RETURN = "episode/return", "eval/return"


def read_rows(path: Path) -> list[dict[str, str]]:
    """Return the rows of a metrics file, without a last line that a killed process left incomplete."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.DictReader(text.splitlines())
        rows = list(reader) if text.endswith("\n") else list(reader)[:-1]
        if "\n" in text and "env_steps" not in (reader.fieldnames or ()):
            raise ValueError("it has no comma-separated column env_steps")
        return [_normalize_row(row) for row in rows if row.get("env_steps")]
    except (ValueError, OverflowError, csv.Error) as error:
        reason = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise UsageError(
            f"{path} was damaged, or saved by another program: {reason}. Restore it, or move it away."
        ) from None


def _normalize_row(row: dict[str, str]) -> dict[str, str]:
    """Check that the cells are numbers. A spreadsheet may have written `env_steps` as 1.00E+05."""
    if None in row:
        raise ValueError(f"the row of step {row['env_steps']} has more cells than the header")
    numbers = {key: float(cell) for key, cell in row.items() if cell}
    return row | {"env_steps": str(int(numbers["env_steps"]))}


def extract_series(rows: list[dict[str, str]], x_column: str, y_column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of both columns, for the rows that have a value in `y_column`."""
    points = np.array([(row[x_column], row[y_column]) for row in rows if row.get(y_column)], float).reshape(-1, 2)
    return points[:, 0], points[:, 1]
