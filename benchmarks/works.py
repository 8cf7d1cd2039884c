"""What `throughput.py` times: glueq's jobs, each with its peers' on the same work."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import contestants
import peers
from contest import Job, usable_cores
from contestants import CARTPOLE

# SBX sits out the rows with convolutions, where it has a ninth of Stable-Baselines3's speed.
SB3, SBX = "Stable-Baselines3", "SBX"
_LIBRARIES = {SB3: "stable_baselines3", SBX: "sbx"}
_PUBLISHED_RUNS = str(Path(__file__).absolute().parent / "results" / "atari-100k")


@dataclasses.dataclass
class Work:
    """Each of `ours` is a row, beside the fastest of `peers` or, without any, the first floor."""

    about: str
    ours: Mapping[str, Job]
    peers: Mapping[str, Job] = dataclasses.field(default_factory=dict)
    floors: Mapping[str, Job] = dataclasses.field(default_factory=dict)
    unit: str = "steps/s"  # with "s", each job is timed once through, from the start of its Python
    cores: int = 1  # 0 for all
    needs: tuple[str, ...] = ()  # of FILES


# Whatever the presets are, these leave out all that the peers do not do.
_PLAIN = {"normalise_observations": False, "rewards": "raw", "learning_rate": 3e-4, "device": "cpu"}
_ATARI = {"rom": "pong", "num_envs": 8, "network_type": "nature", "rewards": "clip"}
_REPLAY = _PLAIN | {"max_history": 50_000, "replay_start_size": 256, "n_step": 1}
_DQN = _REPLAY | {"preset": "dqn", "agent": "dqn", "batch_size": 32, "update_frequency": 4}
_DQN |= {"freeze_interval": 4000, "epsilon_start": 0.1, "epsilon_decay": 0}
_PPO = _PLAIN | {"agent": "ppo", "rollout_steps": 1024, "batch_size": 64, "rollout_passes": 10}
_DDPG = _REPLAY | {"agent": "ddpg", "batch_size": 256, "update_frequency": 1}
_DDPG |= {"target_tau": 0.005, "noise_scale": 0.1}
_DDPG |= {"twin_critics": False, "weight_decay": 0, "average_steps": 0}
_TD3 = _DDPG | {"twin_critics": True, "actor_delay": 2, "target_noise": 0.2}
_PPO_ON_PONG = _PPO | _ATARI | {"rollout_steps": 256, "batch_size": 128, "rollout_passes": 3}
_STORED = _DQN | _ATARI | {"max_history": 4096, "replay_start_size": 4064}
_TRANSPORTS = {"in-process": {"transport": "in-process"}, "three processes": {}}


def _dense(env: str, num_envs: int, *units: int, activation: str = "relu") -> dict[str, Any]:
    layers = [f"{count} {activation}" for count in units]
    network = {"network_type": "dense", "phi_length": 1, "layer": layers}
    return {"env": env, "num_envs": num_envs, **network}


_SMALL_DQN = _DQN | _dense(CARTPOLE, 1, 64, 64)

# Each is made in the working folder, before the first work that needs it.
FILES: dict[str, Job] = {
    peers.PONG_ONNX: partial(contestants.command, arguments=["export", "pong", "--out=pong.onnx"]),
    "small": partial(contestants.store_run, folder="small", steps=300, **_SMALL_DQN),
    "small.onnx": partial(contestants.command, arguments=["export", "small", "--out=small.onnx"]),
    "stored": partial(contestants.store_run, folder="stored", steps=4096, **_STORED),
    "peer's": partial(peers.store_run, folder="peer's", steps=4096, **_STORED),
}


def _training(
    settings: dict[str, Any],
    period_steps: int,
    extra: Mapping[str, Any],
    variants: Mapping[str, Mapping[str, Any]] = _TRANSPORTS,
    rivals: Mapping[str, Mapping[str, Any]] | None = None,
    **fields: Any,
) -> Work:
    """A rival's name begins with its library's. With a period of 0, it times the first step."""
    settings = settings | extra

    def timing(period_steps: int) -> dict[str, int]:
        warm_up_steps = period_steps and settings.get("replay_start_size", 0) + 2 * period_steps
        return {"warm_up_steps": warm_up_steps, "period_steps": period_steps}

    ours = partial(contestants.train, **timing(period_steps), **{"precision": "fp32"} | settings)
    peers_period_steps = min(period_steps, settings.get("rollout_steps", 256))
    theirs = partial(peers.train, **timing(peers_period_steps), **settings)
    return Work(
        _describe(settings),
        {name: partial(ours, **each) for name, each in variants.items()},
        {
            name: partial(theirs, library=_LIBRARIES[name.split(",")[0]], **each)
            for name, each in ({SB3: {}, SBX: {}} if rivals is None else rivals).items()
        },
        **fields,
    )


def _describe(settings: Mapping[str, Any]) -> str:
    units = "×".join(layer.split()[0] for layer in settings.get("layer", []))
    env = settings.get("env", "").split(":")[-1] or settings["rom"]
    parts = [env, units or settings.get("network_type")]
    parts.append(f"{settings['num_envs']} env" + "s" * (settings["num_envs"] > 1))
    if "rollout_steps" in settings:
        parts.append(
            "{rollout_passes} passes over {rollout_steps} in batches of {batch_size}".format(
                **settings
            )
        )
    elif "batch_size" in settings:
        parts.append("a batch of {batch_size} every {update_frequency}".format(**settings))
    return ", ".join(filter(None, parts))


def _updating(
    about: str, settings: dict[str, Any], extra: Mapping[str, Any], **fields: Any
) -> Work:
    """`Learner.train`, beside each library's `train`, on a batch from the replay buffer."""
    settings = settings | extra
    taken = ("network_type", "layer", "batch_size", "learning_rate", "device", "kernels")
    own = {name: settings[name] for name in taken if name in settings}
    env = settings.get("env") or settings["rom"]
    if "rom" in settings:  # a plain learner stacks no frames, so it is given stacks
        env = "stacked pong"
    ours = partial(contestants.update, env=env, precision="fp32", **own)
    libraries = {
        name: partial(peers.update, library=library, **settings)
        for name, library in _LIBRARIES.items()
        if name == SB3 or "env" in settings
    }
    return Work(about, {"": ours}, libraries, unit="updates/s", **fields)


def _command(words: str, **fields: Any) -> Work:
    arguments = [word.format(runs=_PUBLISHED_RUNS) for word in words.split()]
    about = f"`glueq {words.format(runs='results/atari-100k')}`"
    return Work(about, {"": partial(contestants.command, arguments=arguments)}, unit="s", **fields)


def on_a_cpu(extra: Mapping[str, Any]) -> dict[str, Work]:
    """`extra` has further settings for training."""
    training = partial(_training, extra=extra)
    floored = partial(training, rivals={})
    small_ppo = partial(_dense, CARTPOLE, activation="tanh")
    table = {"agent": "tabular", "env": "Taxi-v4", "memory_length": 0}
    plain_loop = {"a plain loop": partial(peers.q_table, env=table["env"])}
    idle = {"agent": "random", "env": str(Path(__file__).absolute().with_name("idle.py")) + ":Idle"}
    threads = sorted({min(len(usable_cores()), count) for count in (1, 2, 4, 8)})[-2:]
    impala = _updating(
        "`Learner.train`: pong, impala, a batch of 32",
        _DQN | _ATARI | {"network_type": "impala"},
        extra,
    )
    impala.peers = {"`--kernels torch`": partial(impala.ours[""], kernels="torch")}
    learners = floored(
        _DQN | _ATARI | {"transport": "in-process"}, 32, variants={"two": {"learners": 2}}, cores=0
    )
    learners.peers = {"one learner": partial(learners.ours["two"], learners=1)}
    onnx = (peers.PONG_ONNX,)
    return {
        "dqn-small": training(_SMALL_DQN, 512),
        "ppo-small": training(_PPO | small_ppo(8, 64, 64), 1024),
        "td3": training(_TD3 | _dense("Pendulum-v1", 1, 256, 256), 32),
        "update-impala": impala,
        "dqn-pong-all-cores": training(
            _DQN | _ATARI,
            32,
            variants={"three processes": {}},
            rivals={f"{SB3}, threads: {count}": {"threads": count} for count in threads},
            cores=0,
        ),
        "dqn-pong": training(_DQN | _ATARI, 32, rivals={SB3: {}}),
        "dqn-pong-one-env": training(_DQN | _ATARI | {"num_envs": 1}, 16, rivals={SB3: {}}),
        "dqn-fast-preset": floored(
            {"rom": "pong", "preset": "fast", "num_envs": 8, "replay_start_size": 256},
            80,
            floors={"the emulator alone": peers.emulator},
        ),
        "dqn-large": training(_DQN | _dense("Acrobot-v1", 32, 400, 400) | {"batch_size": 100}, 256),
        "ppo-one-env": training(_PPO | small_ppo(1, 48, 48) | {"rollout_steps": 512}, 512),
        "ppo-large": training(
            _PPO
            | _dense("Pendulum-v1", 64, 384, 192, activation="tanh")
            | {"rollout_steps": 2048, "batch_size": 512, "rollout_passes": 4},
            2048,
        ),
        "ppo-pong": training(_PPO_ON_PONG, 256, rivals={SB3: {}}),
        "ddpg-small": training(_DDPG | _dense("Pendulum-v1", 16, 72, 40) | {"batch_size": 48}, 128),
        "learners": learners,
        "tabular": floored(table | {"num_envs": 1}, 1024, floors=plain_loop),
        "transport-one-env": floored(
            idle | {"num_envs": 1}, 512, floors={"a bare relay": partial(peers.relay, num_envs=1)}
        ),
        "transport-many-envs": floored(
            idle | {"num_envs": 32},
            8192,
            floors={"a bare relay": partial(peers.relay, num_envs=32)},
        ),
        "update-small": _updating("`Learner.train`: 64×64, a batch of 32", _SMALL_DQN, extra),
        "update-nature": _updating(
            "`Learner.train`: pong, nature, a batch of 32",
            _DQN | _ATARI,
            extra,
            floors={
                "as much arithmetic, in large products": partial(peers.arithmetic, batch_size=32)
            },
        ),
        **{
            f"act-{network}": Work(
                f"`load_policy(...).act` on {env}",
                {"": partial(contestants.act, env=env, network=network)},
                {"onnxruntime": partial(peers.act, env=env, graph=f"{network}.onnx")},
                unit="actions/s",
                needs=needs,
            )
            for network, env, needs in [
                ("small", CARTPOLE, ("small", "small.onnx")),
                ("pong", "pong", onnx),
            ]
        },
        **{
            f"serve-{name}": Work(
                f"`glueq serve pong`, with {clients} at a time asking",
                {"": partial(contestants.serve, clients=clients)},
                {"onnxruntime behind a socket": partial(peers.serve, clients=clients)},
                unit="actions/s",
                needs=onnx,
            )
            for name, clients in [("one-client", 1), ("many-clients", 32)]
        },
        "eval": _command(
            "eval pong --episodes 8 --test-frame-cap 2000 --quiet",
            peers={"onnxruntime in Gymnasium": partial(peers.play, games=8, steps=500)},
            needs=onnx,
        ),
        "record": _command(
            "record pong --steps 1500 --out play.demo --append --quiet",
            peers={
                "onnxruntime in Gymnasium": partial(peers.play, games=1, steps=1500, record=True)
            },
            needs=onnx,
        ),
        "export": _command("export pong --out timed.onnx", peers={"torch.onnx": peers.export}),
        "report": _command(
            "report {runs} --video-seconds 0",
            floors={"reading and one plot": partial(peers.report, folder=_PUBLISHED_RUNS)},
        ),
        "resume": Work(
            "to the first resumed step: pong, nature, 4,096 transitions",
            {"": partial(contestants.resume, folder="stored")},
            {SB3: partial(peers.resume, folder="peer's", **_STORED)},
            unit="s",
            needs=("stored", "peer's"),
        ),
        "first-step-small": training(_SMALL_DQN, 0, rivals={SB3: {}}, unit="s"),
        "first-step-pong": training(_DQN | _ATARI, 0, rivals={SB3: {}}, unit="s"),
    }


def on_a_gpu(extra: Mapping[str, Any]) -> dict[str, Work]:
    """glueq runs in both precisions, and Stable-Baselines3 in fp32."""
    many = _ATARI | {"device": "cuda", "num_envs": 256, "copy_groups": 2}
    training = partial(_training, extra=extra, cores=0)
    precisions = {name: {"precision": name} for name in ("bf16", "fp32")}
    dqn = _DQN | many | {"compress_replay": False}
    rival = {f"{SB3}, 32 envs": {"num_envs": 32, "threads": 4}}
    return {
        "gpu-dqn": training(
            dqn,
            8192,
            variants=precisions
            | {
                "bf16, 64 envs": {"precision": "bf16", "num_envs": 64},
                "bf16, no graphs": {"precision": "bf16", "cuda_graphs": False},
            },
            rivals=rival,
        ),
        "gpu-dqn-large-batches": training(
            dqn | {"batch_size": 256, "update_frequency": 32},
            16384,
            variants=precisions,
            rivals=rival,
        ),
        "gpu-ppo": training(
            _PPO_ON_PONG | many | {"rollout_steps": 4096, "batch_size": 1024},
            4096,
            variants=precisions,
            rivals=rival,
        ),
        "gpu-ppo-preset": training(
            {"rom": "pong", "agent": "ppo", "device": "cuda", "num_envs": 256, "copy_groups": 2}
            | {"rollout_steps": 8192, "rollout_passes": 3, "batch_size": 1024},
            8192,
            variants=precisions,
            rivals={},
            floors={"one emulator alone": peers.emulator},
        ),
    }
