"""What a large replay costs: memory, disk, the pause for a checkpoint, and the wait to resume.

python benchmarks/replay.py size --rom seaquest      # a million transitions of random play
python benchmarks/replay.py growth                   # a small replay, overwritten ten times
"""

import argparse
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import glueq

from contestants import GLUEQ


class Epochs(glueq.Callback):
    """Notes the memory after each epoch, and the latest pause, in which a checkpoint is written."""

    def __init__(self) -> None:
        self.agent_bytes: list[int] = []
        self.total_bytes: list[int] = []
        self._ended_at = time.perf_counter()

    def on_epoch_start(self, progress: Any) -> None:
        self.pause_seconds = time.perf_counter() - self._ended_at

    def on_epoch_end(self, progress: Any, result: Any) -> None:
        sizes = [child.memory_info().rss for child in psutil.Process().children()]
        self.agent_bytes.append(max(sizes))
        self.total_bytes.append(sum(sizes) + psutil.Process().memory_info().rss)
        self._ended_at = time.perf_counter()


def train(run: Path, **settings: Any) -> Epochs:
    epochs = Epochs()
    glueq.train(**settings, run_dir=run, threads=1, test_length=0, quiet=True, callbacks=[epochs])
    return epochs


def measure_size(rom: str, transitions: int, run: Path) -> None:
    epochs = train(
        run,
        rom=rom,
        max_history=transitions,
        replay_start_size=transitions,
        epochs=20,
        steps_per_epoch=transitions // 20,
        checkpoint_minutes=1e6,
        normalise_observations=False,
    )
    agent_bytes, pause = epochs.agent_bytes, epochs.pause_seconds
    # The last epoch is left out, since learning begins in it.
    bytes_each = (agent_bytes[-2] - agent_bytes[0]) / (0.9 * transitions)
    disk_bytes = sum(path.stat().st_size for path in run.glob("checkpoint/*"))
    print(f"{rom}, {transitions:,} transitions")
    print(f"  memory: {bytes_each:.0f} bytes each; the whole agent {agent_bytes[-1] / 1e6:.0f} MB")
    print(f"  disk: {disk_bytes / 1e6:.0f} MB")
    print(f"  a checkpoint with {transitions // 20:,} new transitions: {pause:.2f} s")

    start = time.time()
    resume = [*GLUEQ, "train", "--quiet", f"--resume={run}", "--epochs=21"]
    with subprocess.Popen(resume) as launcher:
        while (run / "run.json").stat().st_mtime < start and launcher.poll() is None:
            time.sleep(0.02)
        print(f"  from the command to the first resumed step: {time.time() - start:.1f} s")
        launcher.send_signal(signal.SIGTERM)


def measure_growth(rom: str, run: Path) -> None:
    sizes = {"max_history": 20_000, "epochs": 10, "steps_per_epoch": 20_000}
    totals = train(run, rom=rom, update_frequency=200, **sizes).total_bytes
    print("MB in all processes, every 20,000 steps:", *(f"{total / 1e6:.0f}" for total in totals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["size", "growth"])
    parser.add_argument("--rom", default="pong")
    parser.add_argument("--transitions", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.measure == "size":
            measure_size(options.rom, options.transitions, Path(folder))
        else:
            measure_growth(options.rom, Path(folder))


if __name__ == "__main__":
    main()
