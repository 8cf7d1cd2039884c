"""Named sets of Atari games."""

import csv
import re
from importlib import resources

from glueq.common.errors import BadInputError

_ATARI_5 = ("battle_zone", "double_dunk", "name_this_game", "phoenix", "qbert")
_ATARI_100K = (
    *("alien", "amidar", "assault", "asterix", "bank_heist", "battle_zone", "boxing", "breakout"),
    *("chopper_command", "crazy_climber", "demon_attack", "freeway", "frostbite", "gopher", "hero"),
    *("jamesbond", "kangaroo", "krull", "kung_fu_master", "ms_pacman", "pong", "private_eye"),
    *("qbert", "road_runner", "seaquest", "up_n_down"),
)


def games_named(name: str) -> list[str]:
    """The games of a set, or else the one game that `name` is."""
    match = re.fullmatch(r"atari[-_ ]?(\d+k?)", name.strip().lower())
    if match is None:
        return [name]
    table = resources.files("glueq.experiment").joinpath("atari_reference_scores.csv")
    all_57 = [row["game"] for row in csv.DictReader(table.read_text("utf-8").splitlines())]
    sets = {"5": list(_ATARI_5), "100k": list(_ATARI_100K), "57": all_57}
    if match[1] not in sets:
        known = ", ".join(f"atari-{size}" for size in sets)
        raise BadInputError(f"there is no set of games {name}; choose from {known}")
    return sets[match[1]]
