"""SPIBB against plain offline learning, by the size of the data. It draws docs/spibb.png.

The behaviour policies are the tabular agent's. Their episodes are drawn from the models of
tabular_scores.py, which also evaluate each improved policy exactly.
"""

import argparse
from pathlib import Path

import numpy as np
from tabular_scores import DISCOUNT, MODELS, ROWS, exact_return, trained_policies

from glueq.agent.tabular.spibb import Spibb, Steps
from glueq.analysis.plots import style

EPISODES = 1, 2, 5, 10, 20, 50, 100, 200, 500, 1_000, 2_000, 5_000, 10_000
METHODS = {"plain (N∧ = 0)": 0, "SPIBB, N∧ = 20": 20, "SPIBB, N∧ = 100": 100}
MOST_STEPS = 300  # of an episode


def play(task: str, policy: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, Steps]:
    """Return each step's episode, and the steps, of as many episodes as the largest data set."""
    model, (memories, observations, actions) = MODELS[task], policy.shape

    def draw(chances: np.ndarray) -> np.ndarray:
        """Each row's choice. It is the row's length where the chances leave the draw over."""
        return (random.random((len(chances), 1)) >= chances.cumsum(axis=1).round(6)).sum(axis=1)

    episodes, columns = np.arange(EPISODES[-1]), []
    hidden = draw(np.tile(model.starts, (len(episodes), 1)))
    rows = draw(model.seen[hidden])
    for _ in range(MOST_STEPS):
        chosen = draw(policy.reshape(-1, actions)[rows]).clip(max=actions - 1)
        rewards, reached = model.rewards[hidden, chosen], draw(model.moves[hidden, chosen])
        goes_on = reached < len(model.starts)
        hidden, (memory, seen) = reached[goes_on], np.divmod(rows[goes_on], observations)
        memory = (memory * (observations + 1) + seen + 1) % memories
        later = np.full(len(rows), -1)
        later[goes_on] = memory * observations + draw(model.seen[hidden])
        columns.append((episodes, rows, chosen, rewards, later))
        episodes, rows = episodes[goes_on], later[goes_on]
        if not len(rows):
            break
    episodes, *steps = map(np.concatenate, zip(*columns, strict=True))
    return episodes, Steps(*steps, np.ones((len(episodes), actions), bool))


def returns_of(task: str, behaviour: np.ndarray, seed: int) -> np.ndarray:
    """Sizes × methods. Each data set holds the smaller ones."""
    episodes, steps = play(task, behaviour, np.random.default_rng(seed))
    by_row, returns = behaviour.reshape(-1, behaviour.shape[2]), []
    for size in EPISODES:
        data = Steps(*(column[episodes < size] for column in steps))
        for least_count in METHODS.values():
            spibb, policy = Spibb.fit(data, by_row, least_count, DISCOUNT), by_row.copy()
            while not spibb.is_solved:
                spibb.sweep()
            policy[spibb.states] = spibb.policy()
            returns.append(exact_return(task, policy.reshape(behaviour.shape)))
    return np.reshape(returns, (len(EPISODES), -1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/spibb.png")
    own = parser.parse_args()
    with style.drawing(width_inches=9, height_inches=5) as figure:
        panels = figure.subplots(2, 3, sharex=True)
        tasks = [(task, beta) for task, memory_length, beta in ROWS if memory_length == 1]
        for (task, beta), column in zip(tasks, panels.T, strict=True):
            behaviour = trained_policies(task, 1, beta, seed=0)[1].astype(float)
            baseline = exact_return(task, behaviour)
            returns = np.sort([returns_of(task, behaviour, s) for s in range(own.seeds)], axis=0)
            summaries = returns.mean(axis=0), returns[: max(own.seeds // 10, 1)].mean(axis=0)
            print(f"{task}: the behaviour policy has {baseline:.3f}")
            for panel, what, values in zip(column, ("mean", "worst tenth"), summaries, strict=True):
                for index, (label, curve) in enumerate(zip(METHODS, values.T, strict=True)):
                    panel.semilogx(EPISODES, curve, label=label, **style.line_style(index))
                    print(f"  {what}, {label}:", *(f"{each:.3f}" for each in curve), flush=True)
                panel.axhline(baseline, color=style.GREY, linewidth=0.8, label="behaviour policy")
                panel.set_title(f"{task}, {what}")
                panel.xaxis.set_major_formatter("{x:,.0f}")
        figure.supxlabel("episodes of data")
        figure.supylabel("discounted return")
        legend = panels[0, 0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside upper center", ncols=len(METHODS) + 1)
    style.save(figure, own.out)


if __name__ == "__main__":
    main()
