"""Gathering the three roles' states into a checkpoint, and handing them back."""

import contextlib
from collections.abc import Callable

from glueq.glue.machine import Glue
from glueq.glue.messages import Chunk, State
from glueq.storage.checkpoints import DamagedCheckpointError, Manifest
from glueq.storage.files import WriteError
from glueq.storage.run_folder import RunFolder, RunStore


def save_checkpoint(glue: Glue, run: RunStore, step: int, experiment_state: State) -> None:
    store = run.checkpoints
    assert store is not None
    run.replace_lost_files()
    agent = glue.agent.save()
    states = {
        "logs": run.sync_logs(),
        "experiment": experiment_state,
        "glue": glue.get_state(),
        "environment": glue.environment.save().state,
        "agent": agent.state,
    }

    def write() -> None:
        chunks = (
            (name, None if store.has_chunk(name) else glue.agent.save_chunk(name))
            for name in agent.chunks
        )
        store.write(step, states, chunks)

    # Files may vanish even while they are being written.
    with contextlib.suppress(WriteError):
        write()
        if store.is_whole():
            return
    write()


def newest_sound_checkpoint(folder: RunFolder, notice: Callable[[str], None]) -> Manifest | None:
    """None if the run never saved. Raises if it did, and every checkpoint is damaged."""
    problems: list[str] = []
    assert folder.checkpoints is not None
    for path in folder.checkpoints.manifest_paths():
        try:
            manifest = folder.checkpoints.open(path)
        except DamagedCheckpointError as damage:
            problems.append(str(damage))
            continue
        if problems:
            notice(f"{problems[0]}, so the checkpoint before it is used")
        return manifest
    if problems:
        raise DamagedCheckpointError("; ".join(dict.fromkeys(problems)))
    return None


def restore_checkpoint(
    glue: Glue, run: RunStore, manifest: Manifest, notice: Callable[[str], None]
) -> State:
    """Put the peers, the glue and the logs back. Returns the experiment's own state."""
    store = run.checkpoints
    assert store is not None
    states = {name: store.read(location) for name, location in manifest.states.items()}
    glue.set_state(states["glue"])
    for role, name in ((glue.environment, "environment"), (glue.agent, "agent")):
        restored = role.restore(states[name])
        for copy in restored.restarted_copies:
            glue.counters[copy].running = False
        for text in restored.notices:
            notice(text)
    for name, location in manifest.chunks.items():
        glue.agent.restore_chunk(Chunk(name, store.read(location)))
    run.rewind_logs(states["logs"])
    return states["experiment"]
