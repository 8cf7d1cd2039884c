"""The native protocol's vocabulary: each call, with the types of its argument and reply."""

import traceback
from typing import Any, NamedTuple

import msgspec

from glueq.glue import messages
from glueq.glue.errors import BadInputError, DivergedError, GlueqError, RoleFailedError
from glueq.glue.wrapper_state import WrapperReport, WrapperUpdate

VERSION = 1


class Signature(NamedTuple):
    argument: Any  # None where the call takes none
    reply: Any


_COMMON = {
    "message": Signature(str, str),
    "cleanup": Signature(None, None),
    "save": Signature(None, messages.Snapshot),
    "save_chunk": Signature(str, messages.State),
    "restore": Signature(messages.State, messages.Restored),
    "restore_chunk": Signature(messages.Chunk, None),
}

SIGNATURES: dict[messages.RoleName, dict[str, Signature]] = {
    "environment": {
        "describe": Signature(None, messages.Task),
        "init": Signature(messages.EnvironmentSetup, messages.Task),
        "step": Signature(messages.EnvironmentCalls, messages.Outcomes),
        "render": Signature(int, Any),
        "report_wrappers": Signature(list[int], list[WrapperReport]),
        "update_wrappers": Signature(WrapperUpdate, None),
        **_COMMON,
    },
    "agent": {
        "describe": Signature(None, messages.AgentDescription),
        "init": Signature(messages.AgentSetup, messages.AgentReport),
        "step": Signature(messages.AgentCalls, messages.Choices),
        "metrics": Signature(None, dict[str, float]),
        "network": Signature(None, messages.State | None),
        "sample_replay": Signature(messages.ReplayQuery, messages.ReplayColumns | None),
        **_COMMON,
    },
}


class Hello(msgspec.Struct):
    version: int
    role: str


class Goodbye(msgspec.Struct):
    """The end of a peer's part in a run: `reason` is empty if all went well."""

    exit_status: int = 0
    reason: str = ""


_ERROR_KINDS: dict[str, type[GlueqError]] = {
    "bad_input": BadInputError,
    "diverged": DivergedError,
    "exception": RoleFailedError,
    "failed": GlueqError,
}


class Failure(msgspec.Struct):
    """The reply to a call that could not be carried out."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException, role: str) -> "Failure":
        for kind, error_type in _ERROR_KINDS.items():
            if isinstance(error, error_type):
                return cls(kind, str(error))
        return cls("exception", f"the {role} failed:\n{''.join(traceback.format_exception(error))}")

    def as_error(self) -> GlueqError:
        return _ERROR_KINDS.get(self.kind, GlueqError)(self.message.rstrip())
