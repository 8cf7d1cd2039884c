"""The benchmarks run, and they count fairly. No test here depends on a speed."""

import runpy
import subprocess
import sys

import pytest

from support import ROOT

BENCHMARKS = ROOT / "benchmarks"
BRIEF = "--repetitions=1", "--turn-seconds=0.01"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="a contest passes descriptors")


def run(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def table(result):
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stdout.splitlines() if line.startswith("| ")]
    heading, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(heading, row, strict=True)) for row in rows]


def number(word):
    return float(word.replace(",", ""))


def test_a_turn_times_whole_periods_after_the_warm_up_and_one_untimed_period():
    contest, reports, steps = runpy.run_path(BENCHMARKS / "contest.py"), [], 0

    class Referee:
        def send(self, figure):
            reports.append(steps)

        def recv(self):
            return 1e-12 if len(reports) < 3 else 0

    clock = contest["Clock"](Referee(), counts_cpu_time=False)
    clock.warm_up_steps, clock.period_steps = 100, 32
    with pytest.raises(contest["ContestOver"]):
        while True:
            steps += 8
            clock.tick(8)
    assert reports == [104, 104 + 2 * 32, 104 + 4 * 32]


def test_the_table_has_the_chosen_rows_and_their_ratios():
    rows = table(run("throughput.py", "tab*", *BRIEF))
    assert [row["Row"] for row in rows] == ["tabular, in-process", "tabular, three processes"]
    for row in rows:
        ours, floor = row["glueq"].split()[0], row["Fastest peer, or floor"].split()[-1]
        ratio = number(row["Ratio"].split()[0])
        assert ratio == pytest.approx(number(ours) / number(floor), rel=0.02)


def test_an_unknown_row_is_refused_with_the_names_of_all():
    result = run("throughput.py", "pop")
    assert result.returncode == 2
    assert "no row is named 'pop'" in result.stderr and "ppo-small" in result.stderr


@pytest.mark.long
def test_two_versions_are_compared():
    flags = "--roms=boxing", "--cores=1", "--set=replay_start_size=100"
    (row,) = table(run("versions.py", sys.executable, *flags, *BRIEF))
    this, other = map(number, row["Peak memory in MB"].split(" / "))
    assert row["Game"] == "boxing" and this == pytest.approx(other, rel=0.2)
