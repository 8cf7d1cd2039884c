"""Our agent under someone else's glue, where it has to write the run folder itself."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glueq import announcements, recording, roles
from glueq.classic.roles import classic_request, join
from glueq.classic.saved_policies import SavedPolicies
from glueq.common.errors import BadInputError, DivergedError
from glueq.common.stopping import StopRequest
from glueq.common.user_code import names_code
from glueq.experiment.classic import ClassicRecords
from glueq.experiment.progress import Position
from glueq.glue.classic import connection as client
from glueq.glue.classic.exposed import ExposedAgent
from glueq.glue.machine import VectorStep
from glueq.glue.messages import AgentSetup
from glueq.progress import Quiet, open_display
from glueq.request import Request
from glueq.startup import start
from glueq.storage.agent_files import read_agent_files

_FREEZE = re.compile(r"(?i)\s*(freeze|unfreeze)[\s_]+(learning|exploring)\s*")
_POLICY = re.compile(r"(?is)\s*(save|load)_policy\b(.*)")


def run_agent(flags: Mapping[str, Any], stop: StopRequest) -> None:
    request = classic_request(flags)
    recording.check(request)
    with open_display(request.place.quiet) as display:
        agent = _RecordedAgent(request, display)
        with join("agent", request.place, stop) as connection, contextlib.closing(agent):
            try:
                client.serve(connection, "agent", agent, agent.after_reply)
            except DivergedError:
                raise
            except BaseException:
                agent.end_run()  # its network is still worth keeping
                raise
            agent.end_run()


class _RecordedAgent(ExposedAgent):
    """Each agent_init begins a run, with a folder of its own and the next seed."""

    def __init__(self, request: Request, display: Quiet) -> None:
        super().__init__(roles.make_agent(request.given))
        self._request = request
        self._display = display
        self._records: ClassicRecords | None = None
        self._resources = contextlib.ExitStack()
        self._first_folder = request.place.run_dir
        self._runs = 0
        self._frozen = {"learning": False, "exploring": False}

    def initialise(self) -> None:
        self.end_run()
        self._runs += 1
        request = self._request
        if self._first_folder and self._runs > 1:
            request.place.run_dir = str(Path(self._first_folder, f"run_{self._runs}"))
        started = self._started = start(request, self.glue)
        self._resources.callback(self.glue.cleanup)
        folder = recording.create_store(request, started)
        self._resources.callback(folder.close)
        # No run.json, so that --resume does not take this for a run that lost its checkpoints.
        folder.write_settings(started.settings)
        folder.rewind_logs({})
        for text in (*request.notices, *started.report.notices):
            self._display.notice(text)
        announcements.opening(self._display, started, folder.path, Position(), request)
        minutes = started.settings["checkpoint_minutes"]
        self._records = ClassicRecords(self.glue.agent, folder, self._display, minutes)
        if self._runs == 1:  # what one run saves, the next may load
            self._policies = SavedPolicies(folder.path)
        self._repeat_freezes()
        request.given["seed"] = started.settings["seed"] + 1

    def played(self, played: VectorStep) -> None:
        if self._records is not None:
            self._records.add_round(played)

    def message(self, text: str) -> str:
        is_built_in = not names_code(self._request.task.agent)  # a user's agent answers for itself
        if is_built_in and (freeze := _FREEZE.fullmatch(text)):
            verb, subject = map(str.lower, freeze.groups())
            return self._freeze(subject, verb == "freeze")
        if is_built_in and (policy := _POLICY.fullmatch(text)):
            return self._save_or_load(policy[1].lower(), policy[2].strip())
        reply = super().message(text)
        if self._records is not None:
            self._records.obey(text)
        return reply

    def _freeze(self, subject: str, frozen: bool) -> str:
        if frozen != self._frozen[subject]:
            self.cut_off()  # so that no episode is learnt from in part
        self._frozen[subject] = frozen
        if self._records is not None:
            self._records.agent_learns = not self._frozen["learning"]
        return super().message(f"{'freeze' if frozen else 'unfreeze'} {subject}")

    def _repeat_freezes(self) -> None:
        for subject, frozen in self._frozen.items():
            if frozen:
                self._freeze(subject, frozen)

    def _save_or_load(self, verb: str, name: str) -> str:
        try:
            if self._records is None:
                raise BadInputError("the agent has a network only between RL_init and RL_cleanup")
            if verb == "save":
                self._policies.save(name, self.glue.agent)
                return "message understood, saving policy"
            network = self._policies.read(name, self.glue.agent).to_state()
        except BadInputError as error:
            refusal = f"{verb}_policy is not obeyed: {error}"
            self._display.notice(refusal)  # few experiments read the reply
            return refusal
        self.cut_off()
        self._records.finish()
        settings, task = self._started.settings, self._started.task
        files = read_agent_files(settings, task)
        self.glue.init_agent(AgentSetup(settings, settings["seed"], task, 1, network, files=files))
        self._records.follow_new_network()
        self._repeat_freezes()
        return "message understood, loading policy"

    def cleanup(self) -> None:
        self.end_run()

    def end_run(self) -> None:
        records, self._records = self._records, None
        if records is not None:
            records.finish()
        self.close()

    def close(self) -> None:
        self._resources.close()
