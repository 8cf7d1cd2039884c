"""Opening a network where there is no environment: what `serve` and `export` share."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec

from glueq import resuming
from glueq.common.errors import BadInputError
from glueq.common.settings import Settings, about, flag
from glueq.common.user_code import EXTERNAL
from glueq.flags import Parser
from glueq.inheritance import check_module
from glueq.looking.settings import NETWORK_HELP
from glueq.options import options_of, pick
from glueq.storage import run_folder
from glueq.storage.files import with_home
from glueq.storage.network_file import NetworkFile, read_network, resolve_network_path
from glueq.wrapped_networks import check_wrappers


class SourceSettings(Settings, frozen=True):
    """The network"""

    encoder: Annotated[str, about("the SPEC of the encoder that it was trained with")] = ""
    network_module: Annotated[str, about("the SPEC of the module that it was trained with")] = ""
    waive_wrappers: Annotated[
        bool, about("its users apply the wrappers that it was trained behind")
    ] = False
    unnormalised: Annotated[
        bool, about("its users apply all those but NormalizeObservation, which glueq applies")
    ] = False
    resize_method: (
        Annotated[Literal["crop", "scale"], about("for deep_q_rl's files, which do not record it")]
        | None
    ) = None

    @property
    def module(self) -> str:
        return self.encoder or self.network_module


def parser_for(command: str, description: str, own: type[Settings]) -> Parser:
    parser = Parser(command, description, [], usage="NETWORK ")
    parser.add_argument("network", metavar="NETWORK", help=NETWORK_HELP)
    for option in (options_of(own) | options_of(SourceSettings)).values():
        parser.add_option(option)
    return parser


@dataclasses.dataclass
class Source:
    path: Path  # of the file
    settings: SourceSettings

    @classmethod
    def open(
        cls, flags: Mapping[str, Any], notice: Callable[[str], None]
    ) -> tuple[Self, NetworkFile]:
        named, settings = Path(with_home(flags["network"])), SourceSettings.take_from(flags)
        path = resolve_network_path(named)
        stored = read_network(path)
        if (module := stored.architecture.module) and not settings.module:
            spec = _module_of_run(named, module.setting)
            settings = msgspec.structs.replace(settings, **{module.setting: spec})
        source = cls(path, settings)
        stored = source._checked(stored)
        reads_screens = any(branch.kind == "picture" for branch in stored.architecture.branches)
        if stored.task is None and reads_screens and not settings.resize_method:
            method = stored.settings.get("resize_method", "scale")
            notice(
                f"deep_q_rl's file does not say how it played; assuming --resize-method {method}"
            )
        return source, stored

    def read(self) -> NetworkFile:
        return self._checked(read_network(self.path))

    def _checked(self, stored: NetworkFile) -> NetworkFile:
        settings, task = self.settings, stored.task
        check_module(stored, msgspec.structs.asdict(settings), str(self.path))
        check_wrappers(stored, str(self.path), settings.waive_wrappers, settings.unnormalised, flag)
        if method := settings.resize_method:
            if task and method != (task.applied and task.applied.resize_method):
                raise BadInputError(
                    f"--resize-method {method} conflicts with {self.path}, which records its own"
                )
            stored.settings["resize_method"] = method
        return stored


def _module_of_run(named: Path, setting: str) -> str:
    """The user named this folder, so its SPEC may be loaded. A file's never is."""
    if not named.is_dir() or not run_folder.holds_run(named):
        return ""
    own = pick(resuming.saved_settings(named), [setting])
    spec = resuming.with_kept_code(named, own).get(setting, "")
    return "" if spec.startswith(EXTERNAL) else spec
