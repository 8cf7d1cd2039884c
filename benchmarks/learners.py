"""What an update costs with one learner and with two, on the same threads.

The nature network learns Pong in one process, and the time between steps is taken once learning
has begun. The contestants take turns, so that a slow spell of the machine falls on all.
"""

import argparse
import os
import statistics
import tempfile
import time

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import glueq

WARM_UP_STEPS = 160
STEPS_PER_UPDATE = 4


class Stopwatch(glueq.Callback):
    def on_step(self, progress, step):
        if progress.step <= WARM_UP_STEPS:
            self.start = time.perf_counter()
        self.seconds = time.perf_counter() - self.start


def milliseconds(updates: int, **settings: object) -> float:
    """For an update and the steps that go with it."""
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        glueq.train(
            rom="pong",
            preset="nature",
            transport="in-process",
            epochs=1,
            steps_per_epoch=WARM_UP_STEPS + STEPS_PER_UPDATE * updates,
            test_length=0,
            replay_start_size=WARM_UP_STEPS - 5 * STEPS_PER_UPDATE,
            max_history=10_000,
            run_dir=folder,
            quiet=True,
            callbacks=[stopwatch],
            **settings,
        )
    return 1000 * stopwatch.seconds / updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 512])
    parser.add_argument("--repetitions", type=int, default=3)
    flags = parser.parse_args()
    for size in flags.batch_sizes:
        common = {"device": flags.device, "threads": flags.threads, "batch_size": size}
        updates = max(3200 // size, 15)
        repetitions = [
            [milliseconds(updates, learners=learners, **common) for learners in (1, 2)]
            for _ in range(flags.repetitions)
        ]
        for learners, times in enumerate(zip(*repetitions, strict=True), 1):
            median, spread = statistics.median(times), f"{min(times):.1f} to {max(times):.1f}"
            print(f"batch {size}, --learners {learners}: {median:.1f} ms ({spread})")


if __name__ == "__main__":
    main()
