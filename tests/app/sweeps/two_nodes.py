"""A Ray cluster of two nodes with a core each, a sweep on it, and the death of one node.

The head claims a GPU, whether or not it has one.

Its arguments are the sweep's, and it ends as the sweep does. It runs only in a network namespace.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from glueq.sweeps.cluster import private_variables


def checkpointed_run_on(raylet):
    for process in raylet.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            for word in process.cmdline():
                run = Path(word.removeprefix("--run-dir="))
                if word.startswith("--run-dir=") and any(run.glob("checkpoint/*.json")):
                    return run
    return None


def cut_the_power(raylet):
    """No process of the node sees another die, and none saves."""
    processes = [raylet, *raylet.children(recursive=True)]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                action(process)


def main(home):
    os.environ.update(private_variables(Path(home)), RAY_TMPDIR=home, TMPDIR=home)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "memory": 4e9, "resources": {"TPU": 0}, "include_dashboard": False}
    quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    head = node | {"num_gpus": 1, "_system_config": quick_to_notice}
    cluster = Cluster(True, head_node_args=head)
    try:
        second = cluster.add_node(**node)
        raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
        command = [sys.executable, "-P", "-m", "glueq", "sweep", f"--ray-address={cluster.address}"]
        with subprocess.Popen([*command, *sys.argv[1:]]) as sweep:
            while not (run := checkpointed_run_on(raylet)):
                assert sweep.poll() is None, "the sweep ended before the node was killed"
                time.sleep(0.05)
            cut_the_power(raylet)
            Path("victim").write_text(run.name)
        return sweep.returncode
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        sys.exit(main(folder))
