"""The arm that each of a sweep's runs belongs to, so that plots and reports can use its name."""

from pathlib import Path

from glueq.common.errors import BadInputError
from glueq.storage import log_layout
from glueq.storage.logs import CsvLog, LogFile, plain_text
from glueq.sweeps.folder import SweepFolder


def record_arm(folder: SweepFolder, run_name: str, arm: str) -> None:
    CsvLog(LogFile(folder.arms), ("arm", "folder")).append((arm, f"runs/{run_name}"))


def read_arms(folder: SweepFolder) -> dict[str, str]:
    """By the run's name, in the sweep's order. Empty for a folder that is no sweep's.

    The summary names them too, but only once the sweep has stopped, and only its latest runs.
    """
    if not folder.holds_sweep:
        return {}
    return _arms_in(folder.summary) | _arms_in(folder.arms)


def _arms_in(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    header = log_layout.find_header(path, lines, "arm")
    rows = (
        dict(zip(header.names, header.cells(line), strict=False)) for line in lines[header.line :]
    )
    return {
        Path(row["folder"]).name: plain_text(row["arm"])
        for row in rows
        if row.keys() >= {"arm", "folder"}
    }
