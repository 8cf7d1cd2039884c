"""One line that names the cause, exit status 2, and nothing left behind."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from glueq.cli import main

from support import ROOT, processes_in, run_glueq

CASES = {
    "train --rom pnog": "unknown game 'pnog'; did you mean pong?",
    "train --rom combat": "does not support the ROM combat",
    "train --rom roms/pong.bin": "no ROM file roms/pong.bin",
    "train --learnig-rate 1": "unknown flag --learnig-rate; did you mean --learning-rate?",
    "train pong": "unexpected argument 'pong'",
    "trian": "did you mean train?",
    "train --config typo.toml": "unknown setting 'discuont' in typo.toml; did you mean discount?",
    "train --config section.toml": "under no [section]",
    "train --config comma.toml": "not valid TOML",
    "train --config utf16.toml": "save it as UTF-8",
    "train --config absent.toml": "cannot read the config file absent.toml",
    "train --discount 1.5": "--discount must be a number, at least 0 and at most 1, not '1.5'",
    "train --learning-rate nan": "--learning-rate must be a number",
    "train --epochs 2.5": "--epochs must be a whole number",
    "train --epochs": "expected one argument",
    "train --preset natrue": "did you mean nature?",
    "train --device gpu": "--device must be auto, cpu, cuda or cuda:N",
    "train --action-set 0,18": "not '18'",
    "train --max-history 100": "--replay-start-size 2000 is more than the replay buffer holds",
    "train --target-score 1 -t 0": "--target-score needs evaluations",
    "train --env CartPole-v1 --action-set full": "--action-set is for Atari",
    "train --max-history 1e11": "100,000,000,000 transitions needs 108,100.00 GB",
    "train --max-history 1e10 --compress-replay false": "needs 70,730.00 GB",
    "train --device cuda:99": "--device cuda:99, but torch",
    "train --nn-file absent.pkl": "absent.pkl: No such file",
    "train --nn-file ~nobody-at-all/x.pkl": "x.pkl: No such file",
    "train --nn-file cut.pkl": "cut.pkl is cut off",
    "train --nn-file foreign.pkl": "foreign.pkl is not a glueq network file",
    "train --nn-file callable.pkl": "names the callable",
    "train --nn-file pong.pkl --rom breakout": "has 6 actions, but breakout has 4",
    "train --nn-file pong.pkl --phi-length 2": "--phi-length 2 conflicts with the network file",
    "train --run-dir pong.pkl/run": "cannot write the run folder pong.pkl/run",
    "train --run-dir old": "old already holds a run",
    "train --resume absent": "no run folder or network file absent",
    "train --resume auto": "--resume auto needs --run-dir",
    "eval": "NETWORK",
    "eval cut.pkl": "cut.pkl is cut off",
    "eval old": "without a network_best.pkl",
    "eval pong.pkl --rom breakout": "has 6 actions",
    "eval pong.pkl --episodes 0": "--episodes must be a whole number, at least 1",
    "agent": "needs the experiment's --address",
    "experiment --address 5555": "neither tcp://HOST:PORT nor ipc://PATH",
}
THROUGH_PROCESSES = [
    "train --rom pnog",
    "train --max-history 1e11",
    "train --run-dir pong.pkl/run",
    *(["train --device cuda"] if not torch.cuda.is_available() else []),
]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.fixture
def files(tmp_path):
    shutil.copy(ROOT / "src/glueq/trained/pong.pkl", "pong.pkl")
    Path("cut.pkl").write_bytes(Path("pong.pkl").read_bytes()[:100_000])
    Path("foreign.pkl").write_bytes(pickle.dumps({"weights": [1, 2]}))
    Path("callable.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    Path("typo.toml").write_text("discuont = 0.9")
    Path("section.toml").write_text("[training]\ndiscount = 0.9")
    Path("comma.toml").write_text("discount = 0,9")
    Path("utf16.toml").write_text("discount = 0.9", encoding="utf-16")
    Path("old").mkdir()
    Path("old/results.csv").write_text("epoch\n")
    return set(tmp_path.rglob("*"))


@pytest.mark.parametrize("command", CASES)
def test_in_one_process(command, files, tmp_path, capfd):
    words = command.split()
    if words[0] == "train":
        words.insert(1, "--transport=in-process")
    assert main(words) == 2
    out, error = capfd.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert CASES[command] in error
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("command", THROUGH_PROCESSES)
def test_through_three_processes(command, files, tmp_path):
    result = run_glueq(*command.split(), env=os.environ | {"TMPDIR": str(tmp_path)})
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert CASES.get(command, "finds no CUDA GPU") in result.stderr
    assert set(tmp_path.rglob("*")) == files
    assert processes_in(tmp_path) == []
