"""The logs' figures by phase and name, as `Run` and TensorBoard give them."""

from collections.abc import Iterator, Mapping
from typing import Any

# By phase: the log with a row for each episode or test, and the metric in each of its columns.
MAIN_LOGS = {"train": "learning.csv", "test": "results.csv"}
METRIC_COLUMNS = {
    "learning.csv": {
        "score": "score",
        "length": "length",
        "mean_loss": "loss",
        "epsilon": "epsilon",
    },
    "results.csv": {
        "reward_per_epoch": "score",
        "best_reward": "best_score",
        "standard_error": "standard_error",
        "num_episodes": "episodes",
        "mean_q": "mean_q",
    },
}
LOGS_WITH_METRICS = (*METRIC_COLUMNS, "metrics.csv", "info.csv")


def metrics_in(log_name: str, row: Mapping[str, Any]) -> Iterator[tuple[str, str, float]]:
    """The phase, name and value of each figure in a row, whose cells are numbers or their text."""
    if log_name == "info.csv":
        yield row["phase"], f"info/{row['name']}", float(row["mean"])
    elif log_name == "metrics.csv":
        is_taken = row["name"] in METRIC_COLUMNS["learning.csv"].values()
        yield "train", "agent/" * is_taken + row["name"], float(row["value"])
    else:
        phase = "train" if log_name == MAIN_LOGS["train"] else "test"
        for column, name in METRIC_COLUMNS[log_name].items():
            if row[column] not in (None, ""):
                yield phase, name, float(row[column])
