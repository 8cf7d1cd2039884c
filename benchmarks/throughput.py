"""Training steps a second: glueq, Stable-Baselines3 and the machine's limits, on the same work."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import contestants
from contest import Clock, Result, hold, usable_cores

PEER = "Stable-Baselines3"

Entries = dict[str, Callable[[Clock], None]]


def has_bf16() -> bool:
    from glueq.agent.backends.native import kernels

    return kernels.BF16 in kernels.instruction_sets()


def on_a_cpu() -> Entries:
    ours, cores = partial(contestants.glueq_training, device="cpu"), len(usable_cores())
    entries: Entries = {"glueq": ours}
    for threads in sorted({1, min(cores, 2), min(cores, 4), min(cores, 8)})[-2:]:
        peer = partial(contestants.peer_training, num_envs=8, threads=threads, device="cpu")
        entries[f"{PEER}, {threads} threads"] = peer
    if has_bf16():
        entries["glueq in fp32"] = partial(ours, precision="fp32")
    entries |= {
        "glueq, on torch alone": partial(ours, kernels="torch"),
        f"{PEER}, 1 env": partial(peer, num_envs=1),
        "glueq, in-process": partial(ours, transport="in-process"),
        "glueq, replay not compressed": partial(ours, compress_replay=False),
        "glueq, 1 env": partial(ours, num_envs=1),
        "glueq, 32 envs": partial(ours, num_envs=32),
        "glueq, in-process, 1 thread": partial(contestants.glueq_by_part, device="cpu"),
    }
    for fewer in (1, 2, 4, 8) if hasattr(os, "sched_setaffinity") else ():
        if fewer < cores:
            entries[f"glueq, on {fewer} of {cores} cores"] = partial(ours, cores=fewer)
    return entries


def on_a_gpu() -> Entries:
    ours = partial(contestants.glueq_training, device="cuda", compress_replay=False)
    peer = partial(contestants.peer_training, threads=4, device="cuda")
    return {
        "glueq": partial(ours, num_envs=256, copy_groups=2),
        "glueq, 64 envs": partial(ours, num_envs=64, copy_groups=2),
        "glueq, no graphs": partial(ours, num_envs=256, copy_groups=2, cuda_graphs=False),
        **{f"{PEER}, {count} envs": partial(peer, num_envs=count) for count in (16, 32)},
    }


def variables(name: str) -> dict[str, str]:
    return {} if name.startswith(PEER) else contestants.VARIABLES


def report(results: dict[str, Result]) -> None:
    limit = results.pop("arithmetic limit")
    print(f"{'':<32}{'steps/s':>9}{'range':>20}{'memory':>10}{'start-up':>10}")
    for name, result in results.items():
        spread = f"{min(result.rates):,.0f} to {max(result.rates):,.0f}"
        print(
            f"{name:<32}{result.median:>9,.0f}{spread:>20}"
            f"{result.peak_bytes / 1e6:>7,.0f} MB{result.start_up_seconds:>8.1f} s"
        )

    peers = [result for name, result in results.items() if name.startswith(PEER)]
    best_peer = max(peers, key=lambda result: result.median)
    rivals = {f"{PEER} at its best": best_peer}
    rivals |= {name: result for name, result in results.items() if not name.startswith(PEER)}
    print("\nglueq's speed as a multiple of:")
    for name, result in rivals.items():
        if name != "glueq":
            print(f"  {name:<32}{results['glueq'].ratio(result)}")

    print(f"\n{PEER} runs fp32.")
    if in_fp32 := results.get("glueq in fp32"):
        print(f"glueq runs bf16. In fp32 it is {in_fp32.ratio(best_peer)} times as fast as that.")

    step_gflop = results["bare update loop"].notes["FLOP a step"] / 1e9
    print(f"\nLarge matrix products run at {limit.median:,.0f} GFLOP/s.")
    print(f"The updates really do {step_gflop:.3f} GFLOP a step. As a share of that limit:")
    for name in ("glueq", "bare update loop"):
        rates = [rate * step_gflop for rate in results[name].rates]
        print(f"  {name:<32}{Result(rates=rates).ratio(limit)}")
    for result in results.values():
        parts = {name[6:]: each for name, each in result.notes.items() if name[:6] == "part: "}
        if parts:
            shares = (f"{name} {each / sum(parts.values()):.0%}" for name, each in parts.items())
            print(f"A step's time, in one thread: {', '.join(shares)}")


def help_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "glueq", "--help"], check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repetitions", type=int, default=5)
    parser.add_argument("--turn-seconds", type=float, default=1.0)
    options = parser.parse_args()
    entries = on_a_cpu() if options.device == "cpu" else on_a_gpu()
    entries |= {
        "bare update loop": partial(
            contestants.bare_updates, screens=contestants.screens_of("pong"), device=options.device
        ),
        "arithmetic limit": partial(contestants.bare_arithmetic, device=options.device),
        "bare emulator, 1 core": contestants.bare_emulator,
    }
    report(hold(entries, options.repetitions, options.turn_seconds, variables))
    print(f"glueq --help: {statistics.median(help_seconds() for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
