"""What an exported file says about itself, for whoever must prepare its inputs."""

import msgspec

from glueq.agent.networks import fit
from glueq.glue.user_code import EXTERNAL
from glueq.glue.wrapper_state import NORMALISER
from glueq.storage.network_file import NetworkFile

VERSION = 1

_POOLING = {"max": "take the maximum of the last two", "average": "average the last two"}
_RESIZING = {
    "scale": "resize to 84×84 (bilinear)",
    "crop": "resize to 84 columns, keeping the proportions (bilinear), and keep the 84 rows above "
    "the last 8",
}


def metadata(stored: NetworkFile) -> dict[str, str]:
    """Each value is JSON."""
    task = stored.task
    values = {
        "version": VERSION,
        "agent": stored.agent,
        "environment": task and task.name.removeprefix(EXTERNAL),
        "step": stored.step,
        "test_epsilon": stored.test_epsilon,
        "observations": fit.raw_observation_space(stored),
        "actions": fit.action_space(stored),
        "action_codes": task.action_codes if task else (),
        "history_frames": stored.architecture.history_frames,
        "applied": task and task.applied,
        "wrappers": task.wrappers if task else (),
        "preprocessing": steps_outside(stored),
    }
    return {f"glueq.{name}": msgspec.json.encode(value).decode() for name, value in values.items()}


def steps_outside(stored: NetworkFile) -> list[str]:
    """What the graph's user must do to observations, in order."""
    task, architecture, steps = stored.task, stored.architecture, []
    if wrappers := stored.wrappers_to_apply():
        steps.append(f"wrap the environment in {', '.join(wrappers)}")
    if fit.normaliser_state(stored):
        steps.append(f"leave out {NORMALISER}, whose statistics are in the graph")
    view = msgspec.to_builtins(task.applied) if task else stored.settings
    if view is None and (skip := stored.settings.get("frame_skip", 1)) != 1:
        steps.append(f"repeat each action for {skip} frames")
    elif view is not None:
        if "frame_skip" in view:
            steps.append(f"repeat each action for {view['frame_skip']} frames")
        if any(branch.kind == "picture" for branch in architecture.branches):
            steps.append("make the screens grey")
            steps += filter(None, [_POOLING.get(str(view.get("frame_pooling")))])
            steps.append(_RESIZING["crop" if view.get("resize_method") == "crop" else "scale"])
    if (history := architecture.history_frames) > 1:
        steps.append(
            f"stack the last {history} observations, oldest first, repeating an episode's first"
        )
    return steps
