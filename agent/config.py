"""The settings that several agents share. Each agent's own section is in its `config.py`.

A default is the `nature` preset's value. A new setting's default must keep the behaviour that
runs had without it, since that is what a stored config which lacks the setting gets.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from glueq.agent.networks.listed_layers import read_layers
from glueq.common.errors import BadInputError, did_you_mean
from glueq.common.schedules import Schedule
from glueq.common.settings import Settings, about
from glueq.common.user_code import names_code

UPDATE_RULES = "deepmind_rmsprop", "rmsprop", "sgd", "adam"

PARTS = {
    "encoder": "encoder_arg",
    "network_module": "network_arg",
    "loss": "loss_arg",
    "auxiliary_loss": "auxiliary_arg",
    "augmentation": "augmentation_arg",
    "addon": "addon_arg",
    "update_rule": "optimizer_arg",
}
"""Maps each setting that can name a user's part to the setting that holds its arguments."""

MODULE_SETTINGS = "encoder", "network_module"
"""The parts that are inside the network, and so are needed wherever its file is opened."""


def user_parts_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `PARTS` that are set to the user's code, as an import path or an object."""
    found = {name: settings.get(name) for name in PARTS}
    if found["update_rule"] in UPDATE_RULES:
        del found["update_rule"]
    return {name: source for name, source in found.items() if source not in (None, "")}


TestEpsilon = Annotated[
    float, about("the probability of a random action in evaluation", ge=0, le=1)
]
TestPolicy = Annotated[
    Literal["final", "behaviour"],
    about(
        "the policy that is evaluated: final is greedy, and behaviour samples from PPO's "
        "policy or from the tabular agent's softmax"
    ),
]
DeathEndsEpisode = Annotated[
    bool, about("in training, treat the loss of a life as a terminal state")
]
Discount = Annotated[Schedule, about("the discount factor γ", ge=0, le=1)]
BatchSize = Annotated[
    int, about("the number of transitions in each update's batch", ge=1, le=65_536)
]
Demonstrations = Annotated[
    str,
    about(
        "a recording or a Minari data set; DQN mixes it into its batches, and --offline learns"
        " from it alone"
    ),
]
AverageSteps = Annotated[
    int,
    about(
        "evaluate and save a moving average of the weights over about this many steps; 0 uses "
        "the latest weights",
        ge=0,
    ),
]
TargetTau = Annotated[
    float,
    about(
        "move the target network this fraction of the way to the online network after each "
        "update (a soft update)",
        ge=0,
        le=1,
    ),
]


class OwnEncoder(Settings, frozen=True):
    """The user's module that replaces the layers which read the observations."""

    topic = "part"
    switches = {"encoder": bool}

    encoder: Annotated[
        str, about("the import path of your torch.nn.Module that maps observations to features")
    ] = ""
    encoder_arg: Annotated[list[str], about("a KEY=VALUE argument for --encoder; repeatable")] = []


class OwnAuxiliaryLoss(Settings, frozen=True):
    """The user's module, whose loss is added to the agent's."""

    topic = "part"
    switches = {"auxiliary_loss": bool}

    auxiliary_loss: Annotated[
        str, about("the import path of your torch.nn.Module whose loss is added to the agent's")
    ] = ""
    auxiliary_arg: Annotated[
        list[str], about("a KEY=VALUE argument for --auxiliary-loss; repeatable")
    ] = []


class OwnAddon(Settings, frozen=True):
    """The user's add-on: a module whose methods the agent calls as it acts and learns."""

    topic = "part"
    switches = {"addon": bool}

    addon: Annotated[
        str,
        about(
            "the import path of your add-on: a torch.nn.Module whose methods can change the "
            "agent's loss, rewards, actions or sampling"
        ),
    ] = ""
    addon_arg: Annotated[list[str], about("a KEY=VALUE argument for --addon; repeatable")] = []


class Offline(Settings, frozen=True):
    """Learning from recorded play alone. Each agent that can do so adds its method's settings."""

    topic = "offline"
    switches = {"offline": bool, "demonstrations": bool}
    is_strict = True

    offline: Annotated[
        bool, about("learn from --demonstrations alone; each update counts as a step")
    ] = False
    demonstrations: Demonstrations = ""
    behaviour_cloning: Annotated[
        bool, about("with --offline, only imitate the recorded actions, as a baseline")
    ] = False


class NetworkSettings(Settings, frozen=True):
    """The settings of a network's inputs and hidden layers."""

    topic = "network"

    network_type: Annotated[
        Literal[
            "nips",
            "nature",
            "linear",
            "fast",
            "pooled",
            "impala",
            "dense",
            "just_ram",
            "big_ram",
            "ram_dropout",
            "wide",
            "mixed_ram",
            "big_mixed_ram",
        ],
        about("the network's architecture"),
    ] = "nature"
    network_width: Annotated[
        int, about("multiply the number of filters in each convolution by this factor", ge=1, le=16)
    ] = 1
    layer: Annotated[
        list[str],
        about(
            "a hidden dense layer, such as '64 tanh'; the listed layers replace those of "
            "--network-type; repeatable"
        ),
    ] = []
    phi_length: Annotated[
        int,
        about("the number of consecutive observations that are stacked into a state", ge=1, le=64),
    ] = 4
    normalise_observations: Annotated[
        bool, about("standardise the network's inputs with a running mean and standard deviation")
    ] = False
    subtract_background: Annotated[
        bool,
        about(
            "normalise images by subtracting each pixel's usual value and dividing by a quarter of"
            " the pixels' range"
        ),
    ] = False
    keep_colour: Annotated[
        bool, about("outside Atari, keep large images in colour; false converts them to grey")
    ] = True
    own_encoder: OwnEncoder | None = None

    def __post_init__(self) -> None:
        read_layers(self.layer)


class CoreSettings(Settings, frozen=True):
    """A recurrent core between the encoder and the head, which remembers the episode so far."""

    topic = "network"
    switches = {"recurrent": lambda cell: cell != "off"}

    recurrent: Annotated[
        Literal["off", "gru", "lstm"],
        about("give the network a memory, by adding a recurrent core of this kind"),
    ] = "off"
    recurrent_units: Annotated[
        int, about("the number of units in the recurrent core", ge=2, le=4096)
    ] = 128
    reward_input: Annotated[
        bool,
        about(
            "feed the last reward to the recurrent core; a deployed policy must then be given "
            "rewards too"
        ),
    ] = True
    sequence_steps: Annotated[
        int,
        about(
            "the length of the sequences on which the recurrent core is trained, in steps",
            ge=1,
            le=1024,
        ),
    ] = 32

    def sequences_in(self, batch_size: int) -> int:
        """Return the number of sequences that together hold at least `batch_size` transitions."""
        return -(-batch_size // self.sequence_steps)


class OwnModule(Settings, frozen=True):
    """The user's module that replaces the whole Q-network."""

    topic = "part"
    switches = {"network_module": bool}

    network_module: Annotated[
        str, about("the import path of your torch.nn.Module that is the whole Q-network")
    ] = ""
    network_arg: Annotated[
        list[str], about("a KEY=VALUE argument for --network-module; repeatable")
    ] = []


class Transfer(Settings, frozen=True):
    """Transfer learning: some layers start from the weights of another network."""

    switches = {"transfer_from": bool}

    transfer_from: Annotated[
        str, about("copy the initial weights of some layers from this network file")
    ] = ""
    transfer_layers: Annotated[
        str, about("the layers to copy from --transfer-from, counted from the input, such as 1,2,3")
    ] = ""
    freeze_transferred: Annotated[bool, about("do not train the transferred layers")] = False
    rotate_kernels: Annotated[
        int,
        about(
            "rotate the kernels of the transferred first layer by 90 degrees: 1 is clockwise, and "
            "-1 anticlockwise",
            ge=-1,
            le=1,
        ),
    ] = 0

    def __post_init__(self) -> None:
        if not self.transfer_layers:
            raise BadInputError("--transfer-from needs --transfer-layers")


class QNetworkSettings(NetworkSettings, frozen=True):
    """The settings of a network that gives a Q-value for each action."""

    dueling: Annotated[
        bool,
        about("use a dueling head, which learns the state's value and the advantages separately"),
    ] = False
    action_input: Annotated[
        bool,
        about("give the network the action as an input, instead of one output for each action"),
    ] = False
    noisy: Annotated[
        float,
        about(
            "the initial noise scale σ₀ of noisy dense layers (NoisyNet), which explore by "
            "perturbing their weights; 0 turns them off",
            ge=0,
        ),
    ] = 0.0
    own_module: OwnModule | None = None
    transfer: Transfer | None = None


class TablePolicy(Settings, frozen=True):
    """The settings of the tabular agent's policy. PPO shares `test_policy`."""

    topic = "tabular"

    softmax_beta: Annotated[
        float,
        about(
            "the inverse temperature β of the tabular agent's behaviour policy, whose "
            "probabilities are proportional to exp(β × Q)",
            ge=0,
        ),
    ] = 0.002
    test_policy: TestPolicy = "final"

    @property
    def test_beta(self) -> float | None:
        """The softmax's β in evaluation, or None if evaluation is greedy."""
        return self.softmax_beta if self.test_policy == "behaviour" else None


class UpdateRule(Settings, frozen=True):
    """Plain gradient descent, and the base of the other rules."""

    update_rule: Annotated[
        str,
        about(
            f"the optimizer: {', '.join(UPDATE_RULES)}, or an import path like torch.optim:RAdam"
        ),
    ] = "deepmind_rmsprop"

    def __post_init__(self) -> None:
        if (rule := self.update_rule) not in UPDATE_RULES and not names_code(rule):
            raise BadInputError(
                f"--update-rule must be one of {', '.join(UPDATE_RULES)}, or an import path such "
                f"as torch.optim:RAdam, not {rule!r:.60}{did_you_mean(rule, UPDATE_RULES)}"
            )


class RmsProp(UpdateRule, frozen=True):
    """deep_q_rl's two forms of RMSProp."""

    switches = {"update_rule": lambda rule: rule in ("rmsprop", "deepmind_rmsprop")}

    rms_decay: Annotated[
        float, about("RMSProp's decay rate ρ for its running averages of the gradient", ge=0, lt=1)
    ] = 0.95
    rms_epsilon: Annotated[
        float, about("the constant that RMSProp adds inside its square root", gt=0)
    ] = 0.01


class Adam(UpdateRule, frozen=True):
    """The Adam optimizer (Kingma and Ba 2015)."""

    switches = {"update_rule": lambda rule: rule == "adam"}

    adam_epsilon: Annotated[
        float, about("the constant ε that Adam adds to its denominator", gt=0)
    ] = 1.5e-4


class OwnOptimizer(UpdateRule, frozen=True):
    """A torch optimizer that the user names."""

    topic = "part"
    switches = {"update_rule": names_code}
    is_strict = True

    optimizer_arg: Annotated[
        list[str],
        about("a KEY=VALUE argument for the torch optimizer that --update-rule names; repeatable"),
    ] = []

    @classmethod
    def needed(cls, switch: str) -> str:
        return "an import path as --update-rule, such as torch.optim:AdamW"


class OptimizerSettings(Settings, frozen=True):
    """The settings of the optimizer, of weight decay and of gradient clipping."""

    rule: UpdateRule | RmsProp | Adam | OwnOptimizer = RmsProp()
    learning_rate: Annotated[Schedule, about("the optimizer's step size", ge=0)] = (
        Schedule.constant(2.5e-4)
    )
    momentum: Annotated[
        float,
        about(
            "the momentum, which is applied to the step that --update-rule has computed", ge=0, lt=1
        ),
    ] = 0.0
    weight_decay: Annotated[
        float,
        about(
            "decoupled weight decay, as in AdamW: each update shrinks the weights by this × the "
            "learning rate",
            ge=0,
        ),
    ] = 0.0
    clip_gradient_norm: Annotated[
        float, about("clip the gradient's norm to this value; 0 turns the clipping off", ge=0)
    ] = 0.0
    clip_gradient_value: Annotated[
        float,
        about("clip each element of the gradient to ± this value; 0 turns the clipping off", ge=0),
    ] = 0.0

    def __post_init__(self) -> None:
        if self.weight_decay * max(self.learning_rate.values) >= 1:
            raise BadInputError(
                f"--weight-decay {self.weight_decay:g} times the --learning-rate must be below 1"
            )


class AgentSettings(Settings, frozen=True):
    """The base of every agent's section. The random agent needs nothing more."""

    @property
    def is_offline(self) -> bool:
        return any(isinstance(each, Offline) for each in msgspec.structs.astuple(self))

    @property
    def method(self) -> str:
        """The name of the method in force, if the agent implements several."""
        return ""

    def first_rates(self) -> tuple[float, float]:
        """Return the initial learning rate and discount, which deep_q_rl puts in folder names."""
        return 0, 0


class NetworkAgentSettings(AgentSettings, frozen=True):
    """The settings that are shared by every agent that trains a network."""

    topic = "learner"

    network: NetworkSettings = NetworkSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    discount: Discount = Schedule.constant(0.99)
    rewards: Annotated[
        Literal["clip", "scale", "raw"],
        about(
            "the rewards that the agent learns from: clipped to ±1, scaled by the size of the "
            "returns, or raw"
        ),
    ] = "clip"
    recover_scales: Annotated[
        bool,
        about(
            "limit outlying rewards, and estimate the scales of rewards and observations again "
            "when recent steps no longer fit them"
        ),
    ] = False
    death_ends_episode: DeathEndsEpisode = True
    test_epsilon: TestEpsilon = 0.05

    def discount_at(self, step: int) -> float:
        return self.discount(step)

    def first_rates(self) -> tuple[float, float]:
        return self.optimizer.learning_rate(0), self.discount_at(0)


class ComputeSettings(Settings, frozen=True):
    """The settings of the hardware that an agent uses."""

    topic = "compute"

    device: Annotated[
        str, about("auto, cpu, cuda or cuda:N", pattern=r"^(auto|cpu|cuda(:\d{1,2})?)$")
    ] = "auto"
    threads: Annotated[
        int,
        about(
            "the number of CPU threads that the agent uses; 0 chooses it automatically",
            ge=0,
            le=1024,
        ),
    ] = 0
    learners: Annotated[
        int,
        about(
            "the number of learner processes that split each batch; they share --threads, and on "
            "GPUs each needs its own",
            ge=1,
            le=256,
        ),
    ] = 1
    precision: Annotated[
        Literal["auto", "fp32", "bf16"],
        about(
            "the floating-point precision of training; auto uses bf16 for a large network on a GPU"
            " or on one thread, if that is faster"
        ),
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "torch", "generic", "avx2", "avx512"],
        about(
            "the instruction set of glueq's CPU kernels; torch uses PyTorch's operations instead"
        ),
    ] = "auto"
    updates: Annotated[
        Literal["auto", "direct", "queued"],
        about(
            "direct waits for each update, and queued sends all of a vector step's updates to the "
            "device at once; auto queues them on a GPU"
        ),
    ] = "auto"
    cuda_graphs: Annotated[
        bool,
        about("on a GPU, capture updates and action selection as CUDA graphs, which run faster"),
    ] = True
    cudnn_deterministic: Annotated[bool, about("use only cuDNN's deterministic algorithms")] = True
