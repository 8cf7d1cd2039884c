"""One table of everything that users call, each beside the fastest peer or else a floor.

Within a row, all have the same networks, batches and updates in fp32, and take turns on the same
cores. A ratio is glueq's speed over the other's, so above 1 is faster, for times too.
"""

import argparse
import fnmatch
import os
import sys
import tempfile
import time
from pathlib import Path

import works

import contest
from contest import Result, Rules

# These hold torch, oneDNN, MKL, OpenBLAS and XLA to AVX2. onnxruntime has no such switch.
_ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def measure(work: works.Work, rules: Rules) -> dict[str, Result]:
    for name in work.needs:
        if not (rules.folder / name).exists():
            contest.race({name: works.FILES[name]}, Rules(rules.folder, repetitions=1))
    jobs = {**work.ours, **work.peers, **work.floors}
    return (contest.race if work.unit == "s" else contest.hold)(jobs, rules)


def rows(name: str, work: works.Work, cores: int, results: dict[str, Result]) -> list[str]:
    def figure(job: str) -> str:
        rate = results[job].median
        return f"{1 / rate:.2f}" if work.unit == "s" else f"{rate:,.{int(rate < 100)}f}"

    others = sorted(work.peers, key=lambda peer: -results[peer].median) + list(work.floors)
    best, *rest = (f"{'floor: ' * (job in work.floors)}{job} {figure(job)}" for job in others)
    return [
        f"| {', '.join(filter(None, [name, variant]))} "
        f"| {results[variant].ratio(results[others[0]])} "
        f"| {figure(variant)} {work.unit} | {best} | {'; '.join(rest)} | {cores} | {work.about} |"
        for variant in work.ours
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="names, or patterns such as 'ppo*'; all by default")
    parser.add_argument("--list", action="store_true", help="name the rows, and time nothing")
    parser.add_argument("--gpu", action="store_true", help="take the rows for a GPU instead")
    parser.add_argument("--cores", type=int, help="in place of each row's own number")
    parser.add_argument("--avx2", action="store_true", help="keep training from using AVX-512")
    contest.add_options(parser, repetitions=3, turn_seconds=0.5)
    options = parser.parse_args()
    usable = len(contest.usable_cores())
    if options.cores is not None and not 0 < options.cores <= usable:
        parser.error(f"--cores must be from 1 to {usable}")
    extra = dict(options.set)
    if options.avx2:
        os.environ.update(_ONLY_AVX2)
        extra["kernels"] = "avx2"
    known = (works.on_a_gpu if options.gpu else works.on_a_cpu)(extra)
    chosen = {}
    for pattern in options.rows or ["*"]:
        if not (names := fnmatch.filter(known, pattern)):
            parser.error(f"no row is named {pattern!r}; there are {', '.join(known)}")
        chosen |= {name: known[name] for name in names}
    if options.list:
        print("\n".join(f"{name:<24}{work.about}" for name, work in chosen.items()))
        return

    began, failed = time.perf_counter(), []
    print("| Row | Ratio | glueq | Fastest peer, or floor | Others | Cores | Work |")
    print("|---|---|--:|---|---|--:|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, work in chosen.items():
            cores = options.cores or work.cores or usable
            rules = Rules(
                Path(folder), cores, options.repetitions, options.turn_seconds, options.cpu_time
            )
            try:
                print(*rows(name, work, cores, measure(work, rules)), sep="\n", flush=True)
            except contest.ContestantError as error:
                print(f"{name}: {error}", file=sys.stderr)
                failed.append(name)
    print(f"\nThat took {time.perf_counter() - began:.0f} s.")
    if failed:
        sys.exit(f"These rows failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
