"""A sweep from its plan to its summary."""

import collections
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from glueq.glue.errors import BadInputError, GlueqError, StoppedError
from glueq.glue.stopping import StopRequest
from glueq.sweeps import cluster, summary
from glueq.sweeps.choices import SweepSettings
from glueq.sweeps.display import Silent, count_states, open_display
from glueq.sweeps.folder import SweepFolder
from glueq.sweeps.grid import SweepRun
from glueq.sweeps.planning import PlannedRun, plan_runs
from glueq.sweeps.status import Status
from glueq.terminal import command_line, say, short_path

_NO_RAY = 'a sweep needs the ray extra: run pip install ".[ray]" in the glueq clone'


def dry_run(runs: Sequence[SweepRun], folder: SweepFolder, sweep: SweepSettings) -> None:
    planned = plan_runs(runs, folder, sweep)
    say(f"{summary.needs_table(planned)}\n\n{_opening(planned, folder)}")
    for text in _code_notices(planned, folder) + [_NO_RAY] * (not _has_ray()):
        say(f"glueq: {text}", sys.stderr)


def run_sweep(runs: Sequence[SweepRun], folder: SweepFolder, sweep: SweepSettings) -> None:
    if not _has_ray():
        raise BadInputError(_NO_RAY)
    planned = plan_runs(runs, folder, sweep)
    statuses = [
        Status(plan, folder, "finished" if plan.action == "skip" else "waiting") for plan in planned
    ]
    stop = StopRequest()
    with folder.held(), open_display(statuses, sweep.quiet) as display:
        display.say(_opening(planned, folder))
        for text in _code_notices(planned, folder):
            display.notice(text)
        with stop.on_signals():
            if any(status.state == "waiting" for status in statuses):
                _run_on_ray(statuses, sweep, display, stop)
            for status in statuses:
                status.read_logs()
            summary.write_summary(folder.summary, statuses)
    _close(statuses, folder, sweep.quiet, stop)


def _run_on_ray(
    statuses: Sequence[Status], sweep: SweepSettings, display: Silent, stop: StopRequest
) -> None:
    to_do = [status for status in statuses if status.state == "waiting"]
    ray = cluster.joined_ray(sweep.ray_address) if sweep.ray_address else cluster.local_ray()
    with ray as variables, stop.on_signals():  # again, since Ray puts in a handler of its own
        from glueq.sweeps import dispatch  # it imports Ray, which must first have its variables

        needs = dispatch.needs_on_cluster(to_do, display, stop)
        dispatch.check_fit(needs, display, can_grow=bool(sweep.ray_address))
        stop.raise_if_requested()
        for status in to_do:
            if status.plan.action == "redo":
                status.folder.set_aside(status.name)
            status.folder.write_request(status.name, status.plan.request)
            status.read_logs()
        dispatch.run_all(to_do, needs, variables, display, stop)


def _close(statuses: Sequence[Status], folder: SweepFolder, quiet: bool, stop: StopRequest) -> None:
    if stop.signal_name:
        how_far = f"stopped by {stop.signal_name}, with {count_states(statuses)}"
        raise StoppedError(stop.signal_name, f"{how_far}; the same command goes on from there")
    if not quiet:
        if table := summary.score_table(statuses):
            say(f"\n{table}")
        say(f"\nSummary: {short_path(folder.summary)}")
    _write_report([each.path for each in statuses if each.state == "finished"], folder, quiet)
    if failed := sum(status.state != "finished" for status in statuses):
        raise GlueqError(
            f"{failed} of {len(statuses)} runs failed, as {short_path(folder.summary)} lists; "
            "the same command tries them again"
        )


def _write_report(runs: Sequence[Path], folder: SweepFolder, quiet: bool) -> None:
    """The runs and the summary are safe by now, so a report that fails is only mentioned."""
    folder.report.unlink(missing_ok=True)  # an earlier one would not match the summary
    if not runs:
        return
    try:
        from glueq.reporting import write_report

        write_report(runs, folder.report)
    except StoppedError:
        raise
    except Exception as error:
        again = command_line("report", runs[0].parent)
        say(f"glueq: the report failed ({error}); try it alone with: {again}", sys.stderr)
    else:
        if not quiet:
            say(f"Report:  {short_path(folder.report)}")


def _opening(planned: Sequence[PlannedRun], folder: SweepFolder) -> str:
    counts = collections.Counter[str](plan.action for plan in planned)
    words = {"skip": "done already", "resume": "to resume", "redo": "to redo", "start": "to start"}
    parts = ", ".join(f"{counts[action]} {words[action]}" for action in words if counts[action])
    return f"{len(planned)} run{'s' * (len(planned) != 1)} in {short_path(folder.path)}: {parts}"


def _code_notices(planned: Sequence[PlannedRun], folder: SweepFolder) -> list[str]:
    counts = collections.Counter(file for plan in planned for file in plan.changed_files)
    return [
        f"{short_path(file)} has changed, so the {'run' if count == 1 else f'{count} runs'} that "
        f"used it must begin again; old folders move to {short_path(folder.superseded)}, unless "
        "--accept-changed-code keeps them"
        for file, count in counts.items()
    ]


def _has_ray() -> bool:
    return importlib.util.find_spec("ray") is not None
