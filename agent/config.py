"""The settings that the built-in agents share. The defaults are the `nature` preset's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from glueq.agent.networks.listed_layers import read_layers
from glueq.agent.schedules import Horizons, Schedule, constant, read_schedule
from glueq.common.errors import BadInputError, did_you_mean
from glueq.common.settings import Settings, about
from glueq.common.user_code import names_code

MOST_N_STEP = 1000
UPDATE_RULES = "deepmind_rmsprop", "rmsprop", "sgd", "adam"

PARTS = {
    "encoder": "encoder_arg",
    "network_module": "network_arg",
    "loss": "loss_arg",
    "auxiliary_loss": "auxiliary_arg",
    "augmentation": "augmentation_arg",
    "update_rule": "optimizer_arg",
}
"""Each setting that can name a part of the user's own, and the one that holds its arguments."""

MODULE_SETTINGS = "encoder", "network_module"
"""The parts that are inside the network, and so are needed wherever its file is opened."""


def user_parts_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `PARTS` that are set to the user's code: a SPEC or, from Python, an object."""
    found = {name: settings.get(name) for name in PARTS}
    if found["update_rule"] in UPDATE_RULES:
        del found["update_rule"]
    return {name: source for name, source in found.items() if source not in (None, "")}


class PartSettings(Settings, frozen=True):
    """Your own parts of an agent"""

    encoder: Annotated[str, about("your torch.nn.Module from observations to features: a SPEC")] = (
        ""
    )
    encoder_arg: Annotated[list[str], about("KEY=VALUE for --encoder; repeatable")] = []
    network_module: Annotated[str, about("your own torch.nn.Module as the Q-network: a SPEC")] = ""
    network_arg: Annotated[list[str], about("KEY=VALUE for --network-module; repeatable")] = []
    loss: Annotated[str, about("your own loss function: file.py:name or module:name")] = ""
    loss_arg: Annotated[list[str], about("KEY=VALUE for --loss; repeatable")] = []
    auxiliary_loss: Annotated[str, about("your torch.nn.Module whose loss is added: a SPEC")] = ""
    auxiliary_arg: Annotated[list[str], about("KEY=VALUE for --auxiliary-loss; repeatable")] = []
    augmentation: Annotated[str, about("your function of each batch's observations: a SPEC")] = ""
    augmentation_arg: Annotated[list[str], about("KEY=VALUE for --augmentation; repeatable")] = []
    optimizer_arg: Annotated[
        list[str], about("KEY=VALUE for the torch optimizer that --update-rule names; repeatable")
    ] = []


class NetworkSettings(Settings, frozen=True):
    """Network"""

    network_type: Annotated[
        Literal[
            "nips",
            "nature",
            "linear",
            "fast",
            "dense",
            "just_ram",
            "big_ram",
            "ram_dropout",
            "mixed_ram",
            "big_mixed_ram",
        ],
        about("the network's architecture"),
    ] = "nature"
    layer: Annotated[
        list[str], about("a hidden dense layer in place of the type's, as '64 tanh'; repeatable")
    ] = []
    phi_length: Annotated[int, about("observations stacked into a state", ge=1, le=64)] = 4
    dueling: Annotated[bool, about("learn the state's value and the advantages apart")] = False
    action_input: Annotated[bool, about("Q(s, a) takes the action as an input")] = False
    atoms: Annotated[
        int, about("learn a distribution over this many returns (C51); 0 for none", ge=0, le=1024)
    ] = 0
    value_min: Annotated[float, about("the lowest atom's return", ge=-1e30)] = -10.0
    value_max: Annotated[float, about("the highest atom's return", le=1e30)] = 10.0
    atom_spacing: Annotated[
        Literal["even", "sinh"], about("sinh puts the atoms closest together near a return of 0")
    ] = "even"
    quantiles: Annotated[
        int, about("learn this many quantiles of the return (QR-DQN); 0 for none", ge=0, le=1024)
    ] = 0
    noisy: Annotated[
        float, about("σ₀ of noisy dense layers, which explore by themselves; 0 for none", ge=0)
    ] = 0.0
    normalise_observations: Annotated[
        bool, about("centre and scale the inputs by statistics gathered in play")
    ] = False
    subtract_background: Annotated[
        bool, about("normalise images as (pixel − its usual value) / a quarter of the range")
    ] = False
    keep_colour: Annotated[bool, about("outside Atari, do not turn large images grey")] = True
    preprocessing_version: Annotated[
        int,
        about(
            "outside Atari, 1 rounds images to bytes and resizes large ones to 84×84", ge=1, le=2
        ),
    ] = 2
    transfer_layers: Annotated[
        str, about("the layers that --transfer-from gives, counted from the input: 1,2,3")
    ] = ""
    freeze_transferred: Annotated[bool, about("do not train the transferred layers")] = False
    rotate_kernels: Annotated[
        int, about("turn the transferred first layer: 1 clockwise, -1 anticlockwise", ge=-1, le=1)
    ] = 0

    def __post_init__(self) -> None:
        read_layers(self.layer)
        if self.atoms == 1:
            raise BadInputError("--atoms must be at least 2, or 0 for no distribution")
        if self.value_min >= self.value_max:
            raise BadInputError(
                f"--value-min {self.value_min:g} must be below --value-max {self.value_max:g}"
            )


class LearnerSettings(Settings, frozen=True):
    """Learner"""

    update_rule: Annotated[
        str, about(f"the optimizer: {', '.join(UPDATE_RULES)}, or a SPEC such as torch.optim:RAdam")
    ] = "deepmind_rmsprop"
    learning_rate: Annotated[float, about("the optimizer's step size", ge=0)] = 2.5e-4
    learning_rate_schedule: Annotated[str, about("a schedule in place of --learning-rate")] = ""
    rms_decay: Annotated[float, about("RMSProp's ρ", ge=0, lt=1)] = 0.95
    rms_epsilon: Annotated[float, about("RMSProp's constant, inside the root", gt=0)] = 0.01
    adam_epsilon: Annotated[float, about("Adam's constant", gt=0)] = 1.5e-4
    momentum: Annotated[float, about("momentum on the finished step", ge=0, lt=1)] = 0.0
    batch_size: Annotated[int, about("transitions in an update", ge=1, le=65_536)] = 32
    batch_accumulator: Annotated[
        Literal["sum", "mean"], about("how a batch's losses are combined")
    ] = "sum"
    clip_delta: Annotated[
        float, about("the TD error beyond which the loss is linear (Huber); 0 for squared", ge=0)
    ] = 1.0
    clip_gradient_norm: Annotated[float, about("the gradient's greatest norm; 0 for any", ge=0)] = (
        0.0
    )
    clip_gradient_value: Annotated[
        float, about("the greatest size of each of the gradient's elements; 0 for any", ge=0)
    ] = 0.0
    l1: Annotated[float, about("the penalty L1·Σ|w|, on layers that list none", ge=0)] = 0.0
    l2: Annotated[float, about("the penalty L2·Σw²/2, on layers that list none", ge=0)] = 0.0
    weight_decay: Annotated[
        float, about("decoupled, as in AdamW: weights shrink by this × the learning rate", ge=0)
    ] = 0.0
    discount: Annotated[float, about("γ, the discount on later rewards", ge=0, le=1)] = 0.99
    discount_schedule: Annotated[str, about("a schedule in place of --discount")] = ""
    n_step: Annotated[int, about("rewards summed before bootstrapping", ge=1, le=MOST_N_STEP)] = 1
    n_step_schedule: Annotated[str, about("a schedule in place of --n-step; rounded")] = ""
    hl_gauss: Annotated[
        float,
        about("with --atoms, HL-Gauss in place of C51: its σ, in atoms; 0 for none", ge=0, le=10),
    ] = 0.0
    munchausen: Annotated[
        float,
        about("Munchausen DQN's α, which widens the best action's lead; 0 for none", ge=0, le=1),
    ] = 0.0
    munchausen_temperature: Annotated[float, about("Munchausen DQN's τ", ge=1e-6)] = 0.03
    double_q: Annotated[
        bool, about("the online network picks the next action, and the target values it")
    ] = False
    trace_decay: Annotated[float, about("SARSA's λ; 0 for no traces", ge=0, le=1)] = 0.0
    update_frequency: Annotated[int, about("steps between update phases", ge=1)] = 4
    update_episodes: Annotated[
        int, about("episodes between update phases, in place of steps", ge=0)
    ] = 0
    updates_per_training: Annotated[int, about("updates in each update phase", ge=1, le=10**6)] = 1
    freeze_interval: Annotated[
        int, about("steps between copies to the target network; -1 for none", ge=-1)
    ] = 10_000
    freeze_episodes: Annotated[
        int, about("episodes between target network copies, in place of steps", ge=0)
    ] = 0
    target_tau: Annotated[
        float, about("a soft target: the share that it moves at each update", ge=0, le=1)
    ] = 0.0
    average_steps: Annotated[
        int,
        about(
            "evaluation and network files get the weights averaged over about this many steps", ge=0
        ),
    ] = 0
    reset_interval: Annotated[
        int, about("steps between resets of the network's weights; 0 for none", ge=0)
    ] = 0
    reset_count: Annotated[int, about("resets after which there are no more; 0 for any", ge=0)] = 0
    reset_keep: Annotated[
        float, about("the share of the encoder's weights that a reset keeps", ge=0, le=1)
    ] = 0.5
    rewards: Annotated[
        Literal["clip", "scale", "raw"],
        about("learn from rewards clipped to ±1, scaled by the size of returns, or as they are"),
    ] = "clip"
    death_ends_episode: Annotated[bool, about("in training, a lost life is terminal")] = True

    def __post_init__(self) -> None:
        self.learning_rates()
        self.horizons()
        if self.weight_decay * max(self.learning_rates().values) >= 1:
            raise BadInputError(
                f"--weight-decay {self.weight_decay:g} times the learning rate must be below 1"
            )
        if (rule := self.update_rule) not in UPDATE_RULES and not names_code(rule):
            raise BadInputError(
                f"--update-rule must be one of {', '.join(UPDATE_RULES)}, or a SPEC such as "
                f"torch.optim:RAdam, not {rule!r:.60}{did_you_mean(rule, UPDATE_RULES)}"
            )

    @property
    def has_target(self) -> bool:
        return self.freeze_interval > 0 or bool(self.freeze_episodes or self.target_tau)

    def learning_rates(self) -> Schedule:
        text = self.learning_rate_schedule or repr(self.learning_rate)
        return read_schedule(text, "--learning-rate-schedule")

    def horizons(self) -> Horizons:
        n_steps = self.n_step_schedule or repr(self.n_step)
        discounts = self.discount_schedule or repr(self.discount)
        return Horizons(
            read_schedule(n_steps, "--n-step-schedule", MOST_N_STEP, lowest=1),
            read_schedule(discounts, "--discount-schedule", 1),
        )

    def resets_by(self, step: int) -> int:
        """How many resets are due by then."""
        due = step // self.reset_interval if self.reset_interval else 0
        return min(due, self.reset_count or due)

    def steps_since_reset(self, step: int) -> int:
        """On which the schedules of n and of the discount depend."""
        return step - self.resets_by(step) * self.reset_interval

    def discount_at(self, step: int) -> float:
        return self.horizons()(self.steps_since_reset(step)).discount


class AugmentationSettings(Settings, frozen=True):
    """Image augmentation"""

    random_shift: Annotated[
        int, about("in training, move each state's images by up to this many pixels", ge=0, le=64)
    ] = 0
    shifted_share: Annotated[
        float, about("the share of states that are shifted; the rest stay in place", gt=0, le=1)
    ] = 1.0
    random_intensity: Annotated[
        float, about("in training, the deviation of a random gain on images", ge=0, lt=0.5)
    ] = 0.0
    augment_targets: Annotated[
        bool, about("also shift and scale the next states, from which targets come")
    ] = True


class TighteningSettings(Settings, frozen=True):
    """Optimality tightening"""

    tightening: Annotated[
        Literal["off", "penalty", "blend"], about("the paper's penalty, or its code's target")
    ] = "off"
    tightening_bounds: Annotated[int, about("K, the bounds taken each way", ge=1, le=64)] = 4
    tightening_reach: Annotated[
        int,
        about(
            "draw the bounds from up to this many steps away; 0 takes the nearest", ge=0, le=1000
        ),
    ] = 0
    tightening_penalty: Annotated[float, about("the penalty's λ", ge=0)] = 4.0
    tightening_weight: Annotated[str, about("the usual target's share of a blend: a schedule")] = (
        "0.8"
    )
    tightening_late: Annotated[
        bool, about("ignore upper bounds until --tightening-weight's schedule ends")
    ] = False
    tightening_earlier: Annotated[
        bool, about("also train the earlier step whose upper bound was broken")
    ] = False

    def __post_init__(self) -> None:
        self.weights()

    def weights(self) -> Schedule:
        return read_schedule(self.tightening_weight, "--tightening-weight", 1)


class ReplaySettings(Settings, frozen=True):
    """Replay buffer"""

    replay: Annotated[
        Literal["uniform", "prioritised"], about("how the replay buffer is sampled")
    ] = "uniform"
    max_history: Annotated[
        int, about("the replay buffer's capacity in transitions", ge=2, le=10**12)
    ] = 1_000_000
    replay_start_size: Annotated[int, about("steps before learning begins", ge=0)] = 50_000
    priority_exponent: Annotated[float, about("prioritised replay's α", ge=0, le=4)] = 0.6
    importance_exponent: Annotated[float, about("prioritised replay's β", ge=0, le=1)] = 0.5
    importance_schedule: Annotated[str, about("a schedule in place of --importance-exponent")] = ""
    compress_replay: Annotated[bool, about("store images compressed, without loss")] = True
    demonstrations: Annotated[str, about("a file of glueq record's, to mix into batches")] = ""
    demonstration_share: Annotated[
        str, about("the demonstrations' share of each batch: a schedule")
    ] = "linear(0.25, 0, 100000)"

    def __post_init__(self) -> None:
        self.importance_exponents()
        self.demonstration_shares()
        if self.replay_start_size > self.max_history:
            raise BadInputError(
                f"--replay-start-size {self.replay_start_size} is more than the replay holds "
                f"(--max-history {self.max_history})"
            )

    def importance_exponents(self) -> Schedule:
        text = self.importance_schedule or repr(self.importance_exponent)
        return read_schedule(text, "--importance-schedule", 1)

    def demonstration_shares(self) -> Schedule:
        return read_schedule(self.demonstration_share, "--demonstration-share", 1)


class ExplorationSettings(Settings, frozen=True):
    """Exploration"""

    epsilon_start: Annotated[float, about("ε until learning begins", ge=0, le=1)] = 1.0
    epsilon_min: Annotated[float, about("ε at the end of its decay", ge=0, le=1)] = 0.1
    epsilon_decay: Annotated[int, about("steps over which ε decays; 0 for none", ge=0)] = 1_000_000
    epsilon_schedule: Annotated[
        str, about("a schedule for ε, in place of its start, minimum and decay")
    ] = ""
    exploration_streak: Annotated[
        int, about("in training, a random action is held for 1 to this many steps", ge=1, le=1000)
    ] = 1
    act_with_average: Annotated[
        bool, about("in training too, play the weights that --average-steps averages")
    ] = False
    latest_share: Annotated[
        float, about("of each --average-steps, the share that the latest weights play", ge=0, le=1)
    ] = 0.0
    guide: Annotated[
        str, about("explore as a classifier does: fitted to demonstrations, or from an .npz")
    ] = ""
    guide_actions: Annotated[str, about("the action for each of an .npz's classes: 0,2,3")] = ""
    guide_updates: Annotated[int, about("updates that fit the guide to demonstrations", ge=1)] = (
        2_000
    )
    test_epsilon: Annotated[float, about("ε in evaluation", ge=0, le=1)] = 0.05

    def __post_init__(self) -> None:
        highest = max(self.epsilons(0).values)
        if self.guide and highest <= self.least_epsilon():
            name = "--epsilon-schedule" if self.epsilon_schedule else "--epsilon-min"
            raise BadInputError(
                f"--guide and this {name} cannot combine: the guide acts only while ε is above "
                "its lowest value"
            )

    def least_epsilon(self) -> float:
        return min(self.epsilons(0).values) if self.epsilon_schedule else self.epsilon_min

    def epsilons(self, learning_begins_step: int) -> Schedule:
        if self.epsilon_schedule:
            return read_schedule(self.epsilon_schedule, "--epsilon-schedule", 1)
        if not self.epsilon_decay:
            return constant(self.epsilon_start)
        steps = learning_begins_step, learning_begins_step + self.epsilon_decay
        return Schedule(steps, (self.epsilon_start, self.epsilon_min))


class ComputeSettings(Settings, frozen=True):
    """Hardware"""

    device: Annotated[
        str, about("auto, cpu, cuda or cuda:N", pattern=r"^(auto|cpu|cuda(:\d{1,2})?)$")
    ] = "auto"
    threads: Annotated[int, about("the agent's threads; 0 chooses", ge=0, le=1024)] = 0
    learners: Annotated[
        int, about("processes that share each batch, and those threads; a GPU each", ge=1, le=256)
    ] = 1
    precision: Annotated[
        Literal["auto", "fp32", "bf16"],
        about("auto trains large networks in bf16 where that is faster"),
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "torch", "generic", "avx2", "avx512"],
        about("on a CPU, the C++ kernels' instruction set, or torch to do without them"),
    ] = "auto"
    updates: Annotated[
        Literal["auto", "direct", "queued"],
        about(
            "wait for each update, or queue a vector step's on the device, as auto does on a GPU"
        ),
    ] = "auto"
    cuda_graphs: Annotated[bool, about("on a GPU, replay updates and acting as CUDA graphs")] = True
    cudnn_deterministic: Annotated[bool, about("use only cuDNN's repeatable algorithms")] = True


class AgentConfig(NamedTuple):
    """A run's settings as an agent reads them. An agent's own group is in its `config.py`."""

    network: NetworkSettings
    learner: LearnerSettings
    augmentation: AugmentationSettings
    tightening: TighteningSettings
    replay: ReplaySettings
    exploration: ExplorationSettings
    compute: ComputeSettings
    parts: PartSettings

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """From the flat form in which settings are stored and sent."""
        return cls(*(group.take_from(settings) for group in GROUPS))

    def user_parts(self) -> dict[str, str]:
        specs = {name: getattr(self.parts, name, self.learner.update_rule) for name in PARTS}
        return user_parts_in(specs)


GROUPS = tuple(AgentConfig.__annotations__.values())
