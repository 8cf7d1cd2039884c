"""A picture of a user's environment: its own if it draws one, and else what the agent sees."""

import inspect

import gymnasium
import numpy as np

from glueq.environment.dialects import Dialect, GymDialect
from glueq.glue.errors import BadInputError
from glueq.glue.pictures import as_picture
from glueq.glue.spaces import Row, Space, as_array, leaves
from glueq.glue.user_code import call_user

RENDER_MODE = "rgb_array"


def own_picture(dialect: Dialect) -> np.ndarray | None:
    """`render` is called only where it is known to return an array, and not to open a window."""
    render = dialect.method("render") or dialect.method("render", 1)
    if render is None:
        return None
    keywords = {}
    if getattr(dialect.instance, "render_mode", None) != RENDER_MODE:
        if "mode" in inspect.signature(render).parameters:  # the older gym
            keywords["mode"] = RENDER_MODE
        elif isinstance(dialect, GymDialect):
            return None

    def draw() -> object:
        try:
            return render(**keywords)
        except NotImplementedError:
            return None
        except gymnasium.error.DependencyNotInstalled as missing:
            raise BadInputError(f"the environment cannot draw itself: {missing}") from None

    drawn = call_user("environment", draw)
    if drawn is None:
        return None
    picture = as_array(drawn)
    brightest = {"f": 1, "i": 255, "u": 255}.get(picture.dtype.kind)
    is_grid = picture.ndim >= 2 and picture.size and picture.shape[2:] in ((), (3,), (4,))
    if not (brightest and is_grid and picture.min() >= 0 and picture.max() <= brightest):
        raise BadInputError(
            f"the environment's render() gave {picture.dtype} {picture.shape}, not rows × columns "
            "× 3 bytes, or floats from 0 to 1"
        )
    if brightest == 1:
        picture = (picture * 255).round()
    return _in_colour(picture[..., :3] if picture.ndim == 3 else picture[..., np.newaxis])


def observed_picture(space: Space, observation: Row) -> np.ndarray | None:
    """The first part of the observation that is a picture."""
    for name, leaf in leaves(space).items():
        if picture := as_picture(leaf):
            planes = picture.channels_last(observation[name][np.newaxis])[0, :, :, -1]
            planes = planes if picture.channels == 3 else planes.max(axis=2, keepdims=True)
            return _in_colour((planes * (255 / picture.brightest)).round().clip(0, 255))
    return None


def _in_colour(planes: np.ndarray) -> np.ndarray:
    return np.array(np.broadcast_to(planes, (*planes.shape[:2], 3)), np.uint8, order="C")
