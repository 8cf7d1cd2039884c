"""What `--recurrent` reaches on tasks that hide part of their state, beside the memoryless agent.

    pip install popgym sb3-contrib
    python benchmarks/memory.py scores [TASK...] [--agents dqn ppo] [--cores gru off] [--seeds 1 2]
    python benchmarks/memory.py tables
    python benchmarks/memory.py race
    python benchmarks/memory.py speed

A run gets only its core and a limit on steps, and is one process with one thread. Its best network
then plays fresh episodes. Times are processor time, without the imports.
"""

import argparse
import functools
import itertools
import runpy
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import glueq
from glueq.play.evaluation import evaluate

HERE = Path(__file__).resolve()
ALONE = {"transport": "in-process", "threads": 1, "quiet": True}
FLICKERING = f"{HERE.parents[1] / 'examples' / 'flickering.py'}:Flickering"
SOLVED = 475


class DelayedCue(gymnasium.Env):
    """One of four cues is shown, then noise for 30 steps, and then naming the cue pays 1.

    Each step forbids some actions at random, so the last action cannot carry the cue.
    """

    observation_space = gymnasium.spaces.Box(-1, 1, (7,))
    action_space = gymnasium.spaces.Discrete(4)
    delay_steps = 30

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(4)), 0
        return self.shown()

    def step(self, action):
        if not self.legal[action]:
            raise RuntimeError("the agent took a forbidden action")
        is_over, self.steps = self.steps == self.delay_steps, self.steps + 1
        observation, info = self.shown()
        return observation, float(is_over and action == self.cue), is_over, False, info

    def shown(self):
        is_asked, random = self.steps == self.delay_steps, self.np_random
        cue = np.eye(4)[self.cue] * (self.steps == 0)
        self.legal = random.random(4) < 0.7
        self.legal[self.cue if is_asked else random.integers(4)] = True
        observation = np.array([*cue, is_asked, *random.uniform(-1, 1, 2)], np.float32)
        return observation, {"action_mask": self.legal.copy()}


def without_velocities() -> gymnasium.Env:
    """The RL Zoo's CartPoleNoVel-v1."""
    env, kept = gymnasium.make("CartPole-v1"), np.float32([1, 0, 1, 0])
    return gymnasium.wrappers.TransformObservation(env, kept.__mul__, env.observation_space)


def popgym(name: str) -> dict[str, Any]:
    return {"env": f"popgym:popgym-{name}-v0"}


TASKS = {  # each with its limit on steps for DQN, and for PPO
    "PositionOnlyCartPoleEasy": (popgym("PositionOnlyCartPoleEasy"), 50_000, 50_000),
    "PositionOnlyCartPoleMedium": (popgym("PositionOnlyCartPoleMedium"), 70_000, 100_000),
    "RepeatPreviousEasy": (popgym("RepeatPreviousEasy"), 50_000, 100_000),
    "DelayedCue": ({"env": f"{HERE}:DelayedCue"}, 100_000, 100_000),
    "Tiger": ({"env": "glueq/Tiger-v0"}, 30_000, 0),
    "Voicemail": ({"env": "glueq/Voicemail-v0"}, 30_000, 0),
    "CheeseMaze": ({"env": "glueq/CheeseMaze-v0"}, 100_000, 0),
    "FlickeringPong": ({"rom": "pong", "wrapper": [FLICKERING]}, 160_000, 0),
}
TABULAR = runpy.run_path(str(HERE.with_name("tabular_scores.py")))


@torch.no_grad()
def exact_return(task: str, run: glueq.Run) -> float:
    """The discounted return, as the tables' is given: over every history that is at all likely."""
    model, module = TABULAR["MODELS"][task], glueq.load_module(run)
    chances, total = model.starts[np.newaxis], 0.0  # history × hidden state
    carried = {}
    if module.state_size:
        carried = {"state": torch.zeros(1, module.state_size)}
        carried |= {"last_action": torch.zeros(1, dtype=torch.long), "last_reward": torch.zeros(1)}
    for step in range(200):
        joint = chances[:, np.newaxis] * model.seen.T
        histories, seen = np.nonzero(joint.sum(axis=2) > 1e-8)
        if not len(seen):
            break
        outputs = module(seen, **{name: each[histories] for name, each in carried.items()})
        actions = (outputs["q_values"] if carried else outputs).argmax(dim=1)
        chances, rewards = joint[histories, seen], model.rewards.T[actions.numpy()]
        total += TABULAR["DISCOUNT"] ** step * (chances * rewards).sum()
        chances = np.einsum("hs,sht->ht", chances, model.moves[:, actions.numpy()])
        if carried:  # in these tasks, a step that goes on pays the same in every state
            paid = torch.tensor(rewards.min(axis=1), dtype=torch.float32)
            carried = {"state": outputs["next_state"], "last_action": actions, "last_reward": paid}
        else:
            chances = chances.sum(axis=0, keepdims=True)
    return total


def score(task: str, agent: str, core: str, seed: int, **more: Any) -> str:
    place, *limits = TASKS[task]
    settings = {"agent": agent, "recurrent": core, "max_steps": limits[agent == "ppo"]} | more
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        run = glueq.train(**place, **settings, **ALONE, seed=seed, run_dir=folder)
        seconds = time.process_time() - started
        if task in TABULAR["MODELS"]:
            found = exact_return(task, run)
        else:
            episodes = 8 if "rom" in place else 400 if task == "DelayedCue" else 50
            found = evaluate(Path(folder), place | {"threads": 1}, episodes).mean
        curve = " ".join(f"{row['reward_per_epoch']:.3g}" for row in run.results)
        steps = run.statistics["steps"]
    return f"{found:.3f} after {steps:,} steps and {seconds:.0f} s (evaluations: {curve})"


def zoo_recurrent_ppo(seed: int) -> Any:
    """With the settings of the RL Zoo's `ppo_lstm.yml` for CartPoleNoVel-v1."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    network = {"net_arch": {"pi": [64], "vf": [64]}, "lstm_hidden_size": 64, "ortho_init": False}
    return RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(make_vec_env(without_velocities, 8, seed), gamma=0.98),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        policy_kwargs=network | {"activation_fn": torch.nn.ReLU, "enable_critic_lstm": True},
        seed=seed,
        device="cpu",
    )


def sb3_to_solve(seed: int) -> str:
    """It is evaluated every 5,000 steps, and that time is not counted."""
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    model = zoo_recurrent_ppo(seed)
    tested = VecNormalize(make_vec_env(without_velocities, 8, seed + 100), training=False)
    tested.obs_rms = model.get_env().obs_rms

    class UntilSolved(BaseCallback):
        mean = testing_seconds = 0.0

        def _on_step(self) -> bool:
            if self.num_timesteps % 5000 == 0:
                started = time.process_time()
                self.mean = evaluate_policy(model, tested, 8)[0]
                self.testing_seconds += time.process_time() - started
            return self.mean < SOLVED

    started, watch = time.process_time(), UntilSolved()
    model.learn(100_000, callback=watch)
    seconds = time.process_time() - started - watch.testing_seconds
    return f"{watch.mean:.0f} after {model.num_timesteps:,} steps and {seconds:.1f} s"


def glueq_to_solve(agent: str, seed: int) -> str:
    """Its start and its evaluations are counted."""
    started = time.process_time()
    settings = {"agent": agent, "recurrent": "gru", "target_score": SOLVED, "seed": seed}
    run = glueq.train(env=without_velocities, **settings, **ALONE, write="nothing")
    mean, steps = run.results[-1]["reward_per_epoch"], run.statistics["steps"]
    return f"{mean:.0f} after {steps:,} steps and {time.process_time() - started:.1f} s"


def speeds(steps: int = 10_240) -> None:
    """The Zoo's work: its rollouts, passes and batches, through two LSTMs of 64 units.

    glueq's actor and critic share one core, so it gets one of 96, with more weights than those two.
    """
    model, started = zoo_recurrent_ppo(1), time.process_time()
    model.learn(steps)
    print(f"RecurrentPPO: {steps / (time.process_time() - started):,.0f} steps/s", flush=True)
    work = {"rollout_steps": 256, "rollout_passes": 20, "batch_size": 256, "sequence_steps": 32}
    work |= {"recurrent": "lstm", "recurrent_units": 96, "layer": ["64"], "max_steps": steps}
    started = time.process_time()
    glueq.train(
        env=without_velocities, agent="ppo", **work, **ALONE, test_length=0, write="nothing"
    )
    print(f"glueq: {steps / (time.process_time() - started):,.0f} steps/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["scores", "tables", "race", "speed"])
    parser.add_argument("tasks", nargs="*", help="a part of each one's name")
    parser.add_argument("--agents", nargs="+", default=["dqn", "ppo"], help="in the race, also sb3")
    parser.add_argument("--cores", nargs="+", default=["gru", "off"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.table == "speed":
        speeds()
    elif options.table == "tables":
        for task, seed in itertools.product(TABULAR["MODELS"], options.seeds):
            policy = TABULAR["trained_policies"](task, memory_length=1, beta=1.0, seed=seed)[0]
            final = TABULAR["exact_return"](task, policy)
            print(f"{task}, a table, seed {seed}: {final:.3f}", flush=True)
    elif options.table == "race":
        for agent, seed in itertools.product(options.agents, options.seeds):
            solve = sb3_to_solve if agent == "sb3" else functools.partial(glueq_to_solve, agent)
            print(f"{agent}, seed {seed}: {solve(seed)}", flush=True)
    else:
        tasks = [task for task in TASKS if any(part in task for part in options.tasks or [""])]
        for run in itertools.product(tasks, options.agents, options.cores, options.seeds):
            if TASKS[run[0]][1 + (run[1] == "ppo")]:
                print("{}, {}, {}, seed {}:".format(*run), score(*run), flush=True)


if __name__ == "__main__":
    main()
