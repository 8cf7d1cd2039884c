"""NCCL at its worst, made of Gloo: once a learner is dead, no call and no abort ever returns.

Run as a program, this is a learner on the pretend GPUs.
"""

import datetime
import os
import runpy
import threading
from types import SimpleNamespace

import pytest
from torch import distributed

from simulated_gpu.device import PretendGpus


class PretendNccl:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        # As torch does, it reads these now. Otherwise an error would abort the process.
        assert os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        assert os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "0"
        self._place, self._gloo, self._is_stuck = (store, rank, size), None, False

    def broadcast(self, buffer, root):
        return self._call("broadcast", buffer, root)

    def allreduce(self, buffer):
        return self._call("allreduce", buffer)

    def abort(self):
        if self._is_stuck:
            threading.Event().wait()

    def _call(self, collective, *arguments):
        self._is_stuck = True
        try:
            if self._gloo is None:  # the first call connects the learners
                options = distributed.ProcessGroupGloo._Options()
                options._devices = [distributed.ProcessGroupGloo.create_device("127.0.0.1")]
                options._timeout = datetime.timedelta(minutes=2)
                self._gloo = distributed.ProcessGroupGloo(*self._place, options)
            work = getattr(self._gloo, collective)(*arguments)
            work.wait()
        except RuntimeError:
            threading.Event().wait()
        self._is_stuck = False
        return work


if __name__ == "__main__":
    distributed.ProcessGroupNCCL = PretendNccl
    with PretendGpus().installed(pytest.MonkeyPatch()):
        runpy.run_module("glueq.agent.backends.distributed", run_name="__main__")
