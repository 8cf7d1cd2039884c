"""The codec's constants, and its socket with two buffers, for programs that frame by hand."""

import io
import socket
from typing import Any

from glueq.common.errors import PeerLostError
from glueq.common.stopping import StopRequest
from glueq.glue.classic import connection, wire
from glueq.glue.classic.python_codec import as_text, to_value
from glueq.glue.classic.wire import Op
from rlglue.types import Action, Observation, Reward_observation_terminal, RL_Abstract_Type

kExperimentConnection = Op.HELLO_EXPERIMENT.value
kAgentConnection = Op.HELLO_AGENT.value
kEnvironmentConnection = Op.HELLO_ENVIRONMENT.value

kAgentInit = Op.AGENT_INIT.value
kAgentStart = Op.AGENT_START.value
kAgentStep = Op.AGENT_STEP.value
kAgentEnd = Op.AGENT_END.value
kAgentCleanup = Op.AGENT_CLEANUP.value
kAgentMessage = Op.AGENT_MESSAGE.value

kEnvInit = Op.ENV_INIT.value
kEnvStart = Op.ENV_START.value
kEnvStep = Op.ENV_STEP.value
kEnvCleanup = Op.ENV_CLEANUP.value
kEnvMessage = Op.ENV_MESSAGE.value

kRLInit = Op.RL_INIT.value
kRLStart = Op.RL_START.value
kRLStep = Op.RL_STEP.value
kRLCleanup = Op.RL_CLEANUP.value
kRLReturn = Op.RL_RETURN.value
kRLNumSteps = Op.RL_NUM_STEPS.value
kRLNumEpisodes = Op.RL_NUM_EPISODES.value
kRLEpisode = Op.RL_EPISODE.value
kRLAgentMessage = Op.RL_AGENT_MESSAGE.value
kRLEnvMessage = Op.RL_ENV_MESSAGE.value
kRLTerm = Op.TERMINATE.value

kLocalHost = connection.LOOPBACK
kDefaultPort = connection.DEFAULT_PORT
kRetryTimeout = 2
kDefaultBufferSize = 4096
kIntSize, kDoubleSize, kCharSize = 4, 8, 1
kUnknownMessage = "Unknown Message: %s\n"


class Network:
    sock: socket.socket

    def __init__(self) -> None:
        self.sendBuffer, self.recvBuffer = io.BytesIO(), io.BytesIO()

    def connect(
        self, host: str = kLocalHost, port: int = kDefaultPort, retryTimeout: float = kRetryTimeout
    ) -> None:
        self.sock = connection.open_socket(connection.Address(host, port), StopRequest())
        self.sock.settimeout(None)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self.sock.close()

    def send(self) -> None:
        self.sock.sendall(self.sendBuffer.getvalue())

    def recv(self, size: int) -> int:
        """Append `size` bytes to the receive buffer, and go back to its start."""
        self.recvBuffer.seek(0, io.SEEK_END)
        missing = size
        while missing > 0:
            part = self.sock.recv(min(missing, 2**16))
            if not part:
                raise PeerLostError("the classic glue is gone: its connection closed")
            missing -= self.recvBuffer.write(part)
        self.flipRecvBuffer()
        return size

    def clearSendBuffer(self) -> None:
        self.sendBuffer = io.BytesIO()

    def clearRecvBuffer(self) -> None:
        self.recvBuffer = io.BytesIO()

    def flipSendBuffer(self) -> None:
        self.sendBuffer.seek(0)

    def flipRecvBuffer(self) -> None:
        self.recvBuffer.seek(0)

    def getInt(self) -> int:
        return self._get("i")

    def getDouble(self) -> float:
        return self._get("d")

    def getString(self) -> str:
        return self._get("s")

    def getAbstractType(self) -> RL_Abstract_Type:
        return RL_Abstract_Type.from_value(self._get("v"))

    def getObservation(self) -> Observation:
        return Observation.from_value(self._get("v"))

    def getAction(self) -> Action:
        return Action.from_value(self._get("v"))

    def putInt(self, value: int) -> None:
        self.sendBuffer.write(_encoded("i", int(value)))

    def putDouble(self, value: float) -> None:
        self.sendBuffer.write(_encoded("d", value))

    def putString(self, value: str | bytes | None) -> None:
        self.sendBuffer.write(_encoded("s", as_text(value)))

    def putAbstractType(self, theItem: RL_Abstract_Type) -> None:
        self.sendBuffer.write(_encoded("v", to_value(theItem, "value")))

    def putRewardObservation(self, rewardObservation: Reward_observation_terminal) -> None:
        self.putInt(rewardObservation.terminal)
        self.putDouble(rewardObservation.r)
        self.putAbstractType(rewardObservation.o)

    def sizeOfAbstractType(self, theItem: RL_Abstract_Type) -> int:
        return len(_encoded("v", to_value(theItem, "value")))

    def sizeOfRewardObservation(self, reward_observation: Reward_observation_terminal) -> int:
        return kIntSize + kDoubleSize + self.sizeOfAbstractType(reward_observation.o)

    putObservation = putAction = putAbstractType
    sizeOfObservation = sizeOfAction = sizeOfAbstractType

    def _get(self, kind: str) -> Any:
        received = memoryview(self.recvBuffer.getvalue())
        field, end = wire.decode_field(kind, received, self.recvBuffer.tell())
        self.recvBuffer.seek(end)
        return field


def _encoded(kind: str, field: Any) -> bytes:
    return wire.encode(0, kind, [field])[wire.HEADER.size :]
