"""`RunConfig`, and the groups of settings that belong to no one role."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from glueq.agent.config import PARTS, AgentConfig
from glueq.agent.registry import AGENTS, AUTO
from glueq.common.settings import Settings, about
from glueq.config import presets
from glueq.environment.settings import AtariSettings
from glueq.experiment.settings import LimitSettings, OutputSettings, ScheduleSettings

FROZEN = "frozen"
"""The agent that plays a network file, as in `glueq eval`."""

if TYPE_CHECKING:
    from glueq.glue.messages import EnvironmentSetup

    PresetName = str
else:
    PresetName = Literal[(AUTO, *presets.NAMES)]


class TaskSettings(Settings, frozen=True):
    """Your own code"""

    env: Annotated[
        str, about("in place of Atari: a Gymnasium id, file.py:Name, module:Name or classic")
    ] = ""
    env_arg: Annotated[list[str], about("KEY=VALUE for the environment; repeatable")] = []
    wrapper: Annotated[
        list[str], about("file.py:Name or module:Name, called on each instance; repeatable")
    ] = []
    waive_wrappers: Annotated[bool, about("use a network without those it was trained behind")] = (
        False
    )
    single_instance: Annotated[
        bool, about("only one can exist, so it both trains and evaluates")
    ] = False
    agent: Annotated[
        str,
        about(f"auto (by the actions), {', '.join(AGENTS)}, file.py:Name, module:Name or classic"),
    ] = "auto"
    agent_arg: Annotated[list[str], about("KEY=VALUE for your own agent; repeatable")] = []


AGENT_CODE = ("agent", *PARTS)
"""The settings whose SPECs the agent's process loads."""


class RunSettings(Settings, frozen=True):
    """Run"""

    preset: Annotated[
        PresetName,
        about("the values of all other settings; auto goes by the environment and the agent"),
    ] = "auto"
    protocol: (
        Annotated[
            Literal["nature", "machado", "dopamine", "fast", "atari-100k"],
            about("play and evaluate Atari as that paper did"),
        ]
        | None
    ) = None
    seed: Annotated[int, about("fixes the whole run", ge=0)] = 0
    deterministic: Annotated[bool, about("false draws a seed, unless --seed gives one")] = True
    nn_file: Annotated[str, about("go on from this network file, or a run's best")] = ""
    transfer_from: Annotated[str, about("start from some layers of this network file")] = ""
    experiment_prefix: Annotated[
        str, about("begins the run folder's name; the game's by default")
    ] = ""


class ProcessSettings(Settings, frozen=True):
    """Processes"""

    transport: Annotated[
        Literal["zeromq", "in-process"], about("three processes, or all roles in one")
    ] = "zeromq"
    env_processes: Annotated[
        int,
        about(
            "processes that share the environments; 0 spreads Atari over spare cores", ge=0, le=1024
        ),
    ] = 0
    process_per_copy: Annotated[
        bool, about("a process for each environment, for a simulator with global state")
    ] = False


class PlaceSettings(Settings, frozen=True):
    """Files and addresses (not recorded in config.toml)"""

    config: Annotated[str, about("a TOML file of settings, which flags override")] = ""
    run_dir: Annotated[str, about("the run's folder; by default a new one under results/")] = ""
    resume: Annotated[
        str, about("a run folder; auto, to start or go on in --run-dir; or a network file")
    ] = ""
    accept_changed_code: Annotated[bool, about("resume although a SPEC's file changed")] = False
    max_restarts: Annotated[int, about("times to resume when a role dies", ge=0)] = 0
    address: Annotated[str, about("the experiment's tcp://HOST:PORT or ipc://PATH")] = ""
    keys: Annotated[str, about("the folder of keys that an address beyond loopback needs")] = ""
    glue_port: (
        Annotated[
            int,
            about("the classic protocol's port; by default RLGLUE_PORT or 4096", ge=0, le=65_535),
        ]
        | None
    ) = None
    glue_host: Annotated[
        str, about("where to listen for classic peers (loopback), or a --classic role's glue")
    ] = ""
    quiet: Annotated[bool, about("print no progress")] = False


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """Every setting of a run, as `resolve` settled it.

    A setting that does not apply, being Atari's or another agent's, has its default here and is
    left out of the flat form.
    """

    run: RunSettings
    task: TaskSettings
    schedule: ScheduleSettings
    limits: LimitSettings
    output: OutputSettings
    atari: AtariSettings  # in any other environment, only `frame_skip` applies
    agent: AgentConfig
    processes: ProcessSettings
    _settings: Mapping[str, Any] = dataclasses.field(repr=False)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """From the flat form."""
        return cls(
            RunSettings.take_from(settings),
            TaskSettings.take_from(settings),
            ScheduleSettings.take_from(settings),
            LimitSettings.take_from(settings),
            OutputSettings.take_from(settings),
            AtariSettings.take_from(settings),
            AgentConfig.from_settings(settings),
            ProcessSettings.take_from(settings),
            copy.deepcopy(dict(settings)),
        )

    def to_settings(self) -> dict[str, Any]:
        """The flat form, which `config.toml` stores and the roles are sent."""
        return copy.deepcopy(dict(self._settings))

    def with_rom(self, rom: str | None) -> Self:
        """With the game as the emulator names it, or with none."""
        if rom is None:
            return self.from_settings({k: v for k, v in self._settings.items() if k != "rom"})
        return self.from_settings({**self._settings, "rom": rom})

    def environment_setup(
        self, env_ids: list[int], renders: bool = False, verbatim: bool = False
    ) -> "EnvironmentSetup":
        """The message that initialises those environments. With `renders`, they can be drawn."""
        from glueq.glue.messages import RENDERS, EnvironmentSetup  # `--help` must not load NumPy

        settings = self.to_settings() | {RENDERS: renders or self.output.display_screen}
        return EnvironmentSetup(settings, self.run.seed, env_ids, verbatim)
