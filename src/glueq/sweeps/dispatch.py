"""Handing the runs to Ray, which places and retries them, and following them to their end."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glueq.common.errors import BadInputError
from glueq.common.notices import logger
from glueq.common.stopping import StopRequest
from glueq.launch.processes import STOP_GRACE_SECONDS
from glueq.sweeps import worker
from glueq.sweeps.resources import Needs, least_gpu_share
from glueq.sweeps.status import Status, SweepProgress

MAX_RETRIES = 100
"""How often a run may lose its worker or node. Each retry goes on from its checkpoint."""

_POLL_SECONDS = 0.5
_BOARD_SECONDS = 2.0


def needs_on_cluster(
    expected: Sequence[Needs], runs: int, stop: StopRequest
) -> Callable[[Needs], Needs]:
    """What each of this many runs, like those expected, is to ask for with the GPUs of now."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    sharing = [needs for needs in expected if needs.gpu_memory]
    gpu_bytes, least_share = 0, 0.0
    if nodes and sharing:
        gpu_bytes = _smallest_gpu_bytes([node["NodeID"] for node in nodes], stop)
        sharing *= math.ceil(runs / len(expected))
        least_share = least_gpu_share(sharing, [node["Resources"] for node in nodes])
    return functools.partial(
        Needs.on_cluster, has_gpus=bool(nodes), gpu_bytes=gpu_bytes, least_share=least_share
    )


def _smallest_gpu_bytes(node_ids: Sequence[str], stop: StopRequest) -> int:
    """Ray counts GPUs, but knows neither their memory nor whether torch can use them."""
    measure: Any = ray.remote(num_cpus=0, max_calls=1)(worker.gpu_bytes)  # its worker then exits
    places = [NodeAffinitySchedulingStrategy(each, soft=False) for each in node_ids]
    tasks = [measure.options(scheduling_strategy=each).remote() for each in places]
    while ray.wait(tasks, num_returns=len(tasks), timeout=_POLL_SECONDS)[1]:
        stop.raise_if_requested()
    sizes = []
    for task in tasks:
        try:
            sizes.append(ray.get(task))
        except ray.exceptions.RayError as error:
            logger.warning(f"a node's GPUs are of no use: {_cause_of(error)}")
    return min(sizes, default=0)


def check_fit(needs_of_runs: Mapping[str, Needs], can_grow: bool) -> None:
    """Refuse, or warn of, a run that fits on no node. Ray would let it wait for ever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes.sort(key=lambda node: node.get("CPU", 0))
    for needs, name in {each: name for name, each in reversed([*needs_of_runs.items()])}.items():
        lacks = [needs.lacking_on(node) for node in nodes]
        if all(lacks) and not can_grow:
            raise BadInputError(f"{name} needs a machine with {lacks[-1]}")
        if all(lacks):
            logger.warning(f"{name} and runs like it wait for a node with {lacks[-1]}")


def run_all(
    next_runs: Callable[[], Sequence[Status]],
    on_cluster: Callable[[Needs], Needs],
    variables: Mapping[str, str | None],
    progress: SweepProgress,
    stop: StopRequest,
) -> None:
    """Submit what `next_runs` gives, and follow it, until it gives none and none is going."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    board: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(worker.Board)
    board = board.options(scheduling_strategy=here).remote()
    retry: dict[str, Any] = {"max_retries": MAX_RETRIES, "retry_exceptions": [worker.RunLostError]}
    train = ray.remote(**retry)(worker.train)
    tasks: dict[Any, Status] = {}
    deadline = math.inf
    while time.monotonic() < deadline:
        for status in () if stop.signal_name else next_runs():
            needs = on_cluster(status.plan.needs)
            asking = train.options(
                num_cpus=needs.cores, memory=needs.memory_bytes, num_gpus=needs.gpus
            )
            tasks[asking.remote(_job(status, needs, variables), board)] = status
        if not tasks:
            break
        for task in ray.wait(list(tasks), timeout=_POLL_SECONDS)[0]:
            _conclude(tasks.pop(task), task, progress, bool(stop.signal_name))
        if stopping := bool(stop.signal_name):
            if deadline == math.inf:
                progress.say("Stopping: each run saves first.")
            deadline = min(deadline, time.monotonic() + STOP_GRACE_SECONDS + _BOARD_SECONDS)
        pruned = {status.name for status in tasks.values() if status.is_pruned}
        try:
            running = ray.get(board.running.remote(stopping, pruned), timeout=_BOARD_SECONDS)
        except ray.exceptions.RayError:  # it is starting, or Ray got the signal too and is gone
            if stopping and not any(worker.is_in_use(each.path) for each in tasks.values()):
                break
            continue
        for task, status in list(tasks.items()):
            _follow(status, running.get(status.name), progress)
            if stopping and status.state == "waiting":
                ray.cancel(task)
                del tasks[task]
        progress.refresh()
    for status in tasks.values():
        status.state = "stopped" if status.state == "running" else status.state


def _cause_of(error: Exception) -> str:
    return str(getattr(error, "cause", error)).strip().partition("\n")[0]


def _job(status: Status, needs: Needs, variables: Mapping[str, str | None]) -> worker.Job:
    # Ray does not hide a node's GPUs from a task that asked for none.
    hidden = {} if needs.gpus else {"CUDA_VISIBLE_DEVICES": ""}
    has_checkpoints = status.plan.config.output.write != "logs"
    return worker.Job(
        status.name, status.folder, has_checkpoints, Path.cwd(), {**variables, **hidden}
    )


def _follow(status: Status, attempt: worker.Attempt | None, progress: SweepProgress) -> None:
    status.state = "waiting" if attempt is None else "running"
    if attempt is not None:
        if status.attempt not in (None, attempt):
            logger.warning(f"{status.name} lost its worker, and resumes on {attempt.host}")
        status.attempt = attempt


def _conclude(status: Status, task: Any, progress: SweepProgress, stopping: bool) -> None:
    try:
        exit_status = ray.get(task)
    except ray.exceptions.RayError as error:
        status.state, status.error = ("stopped", "") if stopping else ("failed", _cause_of(error))
    else:
        if exit_status in (0, worker.TERMINATED):
            status.state = "stopped" if exit_status else "finished"
        else:
            status.fail(exit_status)
    if status.is_pruned and status.state == "stopped":
        status.state = "pruned"
    status.read_logs()
    progress.ended(status)
