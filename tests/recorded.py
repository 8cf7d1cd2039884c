"""Records what a run did, and holds a later run against that record.

Old releases import this module too, so it uses only what glueq has always had.
"""

import csv
import hashlib
import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import glueq

# Bits agree only with the processor, the kernels and the torch that made the record.
EXACT = os.environ.get("GLUEQ_EXACT") == "1"
REPEATABLE = {"device": "cpu", "threads": 1, "precision": "fp32"}
PROJECTIONS = 4


def train(**settings):
    return glueq.train(transport="in-process", quiet=True, **settings)


DIAGNOSTICS = "gradient_norm", "td_error", "weight_norm", "dormant_units"


def read_weights(path):
    return pickle.loads(Path(path).read_bytes())["weights"]


def project(array):
    """Random projections, which differ between two arrays by about the distance between them."""
    size = PROJECTIONS * array.size
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"glueq").digest(size // 8 + 1), np.uint8))
    values = array.astype(np.float64).ravel()
    rows = bits[:size].reshape(PROJECTIONS, -1)
    return [float(2 * (values * row).sum() - values.sum()) for row in rows]


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def record_weights(weights, tolerance):
    """`tolerance(name)` is the distance by which another processor's array may differ."""
    return {
        name: {"digest": digest(array), "projections": project(array), "tolerance": tolerance(name)}
        for name, array in weights.items()
    }


def assert_weights(weights, record, exact=False):
    assert weights.keys() == record.keys()
    for name, array in weights.items():
        expected = pytest.approx(record[name]["projections"], abs=record[name]["tolerance"])
        assert project(array) == expected, name
        assert not exact or digest(array) == record[name]["digest"], name


def read_logs(run):
    """Each log's rows, without their clocks."""
    logs = {}
    for path in sorted(Path(run).glob("*.csv")):
        rows = csv.DictReader(path.read_text("utf-8").splitlines())
        logs[path.name] = [{key: row[key] for key in row if key != "seconds"} for row in rows]
    return logs


def record_run(run):
    """Every network and log."""
    networks = {}
    for path in sorted(Path(run).glob("network_*.pkl")):
        weights = read_weights(path)
        lengths = {name: float(np.linalg.norm(array)) for name, array in weights.items()}
        tolerances = {name: 1e-4 * length + 1e-5 for name, length in lengths.items()}
        networks[path.name] = record_weights(weights, tolerances.get)
    return {"networks": networks, "logs": read_logs(run)}


def assert_run(run, record, most_bonus=0.0):
    """Logs may have gained columns since the record was made, and the diagnostics.

    The releases' `mean_q` still had Munchausen's bonus, which lowered it by up to `most_bonus`.
    """
    assert {path.name for path in Path(run).glob("network_*.pkl")} == record["networks"].keys()
    logs = read_logs(run)
    metrics = logs.get("metrics.csv", [])
    metrics[:] = [row for row in metrics if row["name"] not in DIAGNOSTICS]
    for name, rows in record["logs"].items():
        assert len(logs[name]) == len(rows), name
        for row, recorded in zip(logs[name], rows, strict=True):
            for column, cell in recorded.items():
                agrees = row[column] == cell or _are_close(row[column], cell)
                if column == "mean_q" and most_bonus and not agrees:
                    agrees = 0 < float(row[column]) - float(cell) <= most_bonus
                assert agrees, f"{column} in {name}: {row}, not {recorded}"
    for name, weights in record["networks"].items():
        assert_weights(read_weights(Path(run, name)), weights)


def _are_close(cell, other):
    try:
        return math.isclose(float(cell), float(other), rel_tol=1e-3, abs_tol=1e-5)
    except ValueError:
        return False


def observations(count, shape, dtype, low, high):
    """Fixed observations. NumPy promises never to change this generator's numbers."""
    return np.random.RandomState(0).uniform(low, high, (count, *shape)).astype(dtype)


def answers(network, probe):
    """The network's greedy actions, and perhaps its Q-values, for fixed observations."""
    options, found = probe.get("options", {}), {}
    if "policy" in probe:
        policy = glueq.load_policy(network, **options)
        policy.reset()
        actions = [policy.act(each) for each in observations(8, *probe["policy"])]
        found["actions"] = np.array(actions).tolist()
    if "q_values" in probe:
        batch = observations(4, *probe["q_values"])
        found["q_values"] = glueq.load_network(network, **options).q_values(batch).tolist()
    return found
