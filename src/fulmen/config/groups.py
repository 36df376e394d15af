"""The packaged config groups: their directory and their options."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has `conf` inside the package, and a clone has it at its root.
CONF_DIRECTORY = (
    _PACKAGE_DIRECTORY / "conf" if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parents[1] / "conf"
)


def list_options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF_DIRECTORY / group).glob("[!_]*.yaml"))
