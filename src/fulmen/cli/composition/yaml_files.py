"""Reading the YAML files that users write: experiments, config group options and presets."""

import io
import re
from pathlib import Path

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fulmen.errors import UsageError

# `env:` with all its keys commented out is null, which would erase the choice that the defaults list makes.
_SECTIONS_THAT_CANNOT_BE_NULL = ("algo", "buffer", "env", "model", "eval", "checkpoint", "stop", "trainer", "suggest")


def read_yaml_file(path: Path, is_global: bool = False) -> tuple[DictConfig | ListConfig, str | None]:
    """Return the file's config and the package that its `# @package` line names. It may be UTF-8 or UTF-16."""
    try:
        content = path.read_bytes()
        stream = io.StringIO(content.decode(yaml.reader.Reader(content).encoding).removeprefix("\ufeff"), newline=None)
        config = OmegaConf.load(stream)
    except yaml.reader.ReaderError as error:
        raise UsageError(f"Cannot read {path}: {error.reason} at byte {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"Cannot read {path}: {_format_syntax_error(error, stream.getvalue())}") from None
    except (OmegaConfBaseException, OSError) as error:
        reason = "; ".join(line.strip() for line in str(error).splitlines()[:2])
        raise UsageError(f"Cannot read {path}: {reason}.") from None

    header = re.search(r"(?m)^\s*#\s*@package\s+(\S+)", stream.getvalue())
    package = header[1] if header else None
    if package == "_global_" or is_global:
        if not isinstance(config, DictConfig):
            raise UsageError(f"{path} is a YAML list. It must be a mapping, with a line `key: value` per setting.")
        for key, value in config.items_ex(resolve=False, keys=_SECTIONS_THAT_CANNOT_BE_NULL):
            if value is None:
                del config[key]
    return config, package


def _format_syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    if match := re.search("(?m)^[^#\n]*[:-]\N{NO-BREAK SPACE}.*", text):  # the parser would report a later line
        line_number = text.count("\n", 0, match.start()) + 1
        return f"line {line_number} has a no-break space where YAML needs a space: {match[0]!r}."
    is_key_error = "simple key" in (error.context or "")  # the parser notices it only on the next line
    mark = error.context_mark if is_key_error else error.problem_mark
    reason = ", ".join(filter(None, (error.context, error.problem)))
    if mark is None:
        return f"{reason}."
    line = [*text.split("\n"), ""][mark.line]
    advice = " YAML is indented with spaces, not tabs." if "\t" in line else ""
    return f"{reason}, in line {mark.line + 1}: {line!r}.{advice}"
