"""A sweep on a Ray cluster whose head is sound, and whose three other nodes each have a fault.

Its arguments are the sweep's, and it ends as the sweep does. It runs only in a network namespace.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from glueq.common.isolation import variables_set
from glueq.sweeps.cluster import private_variables


def main(home):
    os.environ.update(private_variables(Path(home)), RAY_TMPDIR=home, TMPDIR=home)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "memory": 4e9, "resources": {"TPU": 0}, "include_dashboard": False}
    node["object_store_memory"] = 80 * 2**20
    cluster = Cluster(True, head_node_args=node)
    try:
        with contextlib.chdir(home):  # where the sweep's path leads to nothing
            cluster.add_node(**node)
        Path(home, "hiding").mkdir()
        Path(home, "hiding/sitecustomize.py").write_text("import sys; sys.modules['glueq'] = None")
        for variables in ({"PYTHONPATH": f"{home}/hiding"}, {"NO_LICENCE": "1"}):
            with variables_set(variables):
                cluster.add_node(**node)
        command = [sys.executable, "-P", "-m", "glueq", "sweep", f"--ray-address={cluster.address}"]
        return subprocess.call([*command, "--run-dir=/proc/self/cwd/out", *sys.argv[1:]])
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        sys.exit(main(folder))
