"""Records a short run's weights for each preset, for tests/agent/test_recorded_weights.py.

When a preset is retuned on purpose, record it again, or without names record them all:

    python tests/record_weights.py [NAME ...]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from recorded import REPEATABLE, read_weights, record_weights, train

FOLDER = Path(__file__).parent / "data" / "weights"

# Each run has two epochs. Whatever takes a preset thousands of steps is brought within them.
ASTERIX = {"rom": "asterix", "env_processes": 1}  # its first rewards come within 40 steps
CARTPOLE = {"env": "CartPole-v1"}
CATCH = {"env": "glueq/Catch-v0"}
PENDULUM = {"env": "Pendulum-v1"}


def replay(start_steps, epoch_steps, **settings):
    sizes = {"max_history": 1000, "replay_start_size": start_steps, "steps_per_epoch": epoch_steps}
    return sizes | settings


FAST = ASTERIX | replay(160, 180, num_envs=4, freeze_interval=60, epsilon_decay=160)
ATARI_100K = ASTERIX | replay(66, 36, epsilon_decay=4, test_episodes=0)
RUNS = {
    "continuous": PENDULUM | replay(40, 60),
    "ddpg": PENDULUM | replay(40, 30),
    "ddpg_pictures": {"env": f"{FOLDER}/dial.py:Dial"} | replay(40, 48),
    "der": ATARI_100K | {"freeze_interval": 4},
    "dqn": ASTERIX | replay(96, 64, num_envs=2, freeze_interval=16, epsilon_decay=24),
    "drq": ATARI_100K,
    "fast": FAST,
    "fast_schedules": FAST
    | {
        "preset": "fast",
        "learning_rate_schedule": "piecewise(200: 1e-3, 300: 2e-4)",
        "n_step_schedule": "piecewise(160: 10, 320: 3)",
        "discount_schedule": "piecewise(200: 0.97, 320: 0.99)",
        "average_steps": 80,
    },
    "large": FAST,
    "nature": ASTERIX | replay(64, 48, freeze_interval=16, epsilon_decay=24),
    "nips": ASTERIX | replay(64, 38, epsilon_decay=8),
    "pictures": CATCH | replay(160, 200, freeze_interval=80, epsilon_decay=160),
    "ppo": CARTPOLE | {"steps_per_epoch": 256, "rollout_steps": 256},
    "ppo_pictures": ASTERIX | {"steps_per_epoch": 128, "rollout_steps": 128, "num_envs": 2},
    "rainbow": ASTERIX | replay(96, 64, num_envs=2, freeze_interval=16),
    "recurrent_fast": FAST,
    "recurrent_pictures": CATCH | replay(160, 200, freeze_interval=80, epsilon_decay=160),
    "recurrent_ppo": CARTPOLE | {"steps_per_epoch": 256, "rollout_steps": 256},
    "recurrent_ppo_pictures": CATCH | {"steps_per_epoch": 128, "rollout_steps": 128, "num_envs": 2},
    "recurrent_vectors": CARTPOLE | replay(160, 240, freeze_interval=80, epsilon_decay=200),
    "sac": PENDULUM | replay(40, 30),
    "sarsa": CARTPOLE | {"steps_per_epoch": 160, "epsilon_decay": 240},
    "sarsa_pictures": ASTERIX | {"steps_per_epoch": 50, "epsilon_decay": 80, "num_envs": 2},
    "tabular": {"env": "glueq/Tiger-v0", "episodes_per_epoch": 40, "evaluation_episodes": 2},
    "td3": PENDULUM | replay(40, 30),
    "td3_bc": PENDULUM | replay(40, 30),
    "vectors": CARTPOLE | replay(160, 240, freeze_interval=80, epsilon_decay=200),
}

# In these, rounding alone has moved an array by up to a tenth of what an epoch changes.
SENSITIVE = {"fast", "fast_schedules", "large", "ppo_pictures", "recurrent_fast"}


def run_preset(name, folder):
    """The weights after each of the two epochs."""
    hardware = {} if name == "tabular" else REPEATABLE
    train(**{"preset": name} | RUNS[name], **hardware, epochs=2, test_length=0, run_dir=folder)
    return [read_weights(Path(folder, f"network_file_{epoch}.pkl")) for epoch in (1, 2)]


def record(name):
    with tempfile.TemporaryDirectory() as folder:
        halfway, final = run_preset(name, f"{folder}/run")

    def tolerance(array):
        """A share of what the second epoch changed, and float32's rounding."""
        moved = np.linalg.norm(final[array] - halfway[array])
        share = 0.3 if name in SENSITIVE else 0.01
        return float(share * moved + 1e-6 * np.linalg.norm(final[array]) + 1e-8)

    arrays = record_weights(final, tolerance)
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in arrays.items())
    (FOLDER / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    names = parser.parse_args().names
    if unknown := set(names) - set(RUNS):
        parser.error(f"no run is named {', '.join(sorted(unknown))}")
    for name in names or RUNS:
        print(name, flush=True)
        record(name)


if __name__ == "__main__":
    main()
