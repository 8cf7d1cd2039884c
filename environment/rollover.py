"""The points really won when a game's score passes its highest and begins again from 0."""

import ale_py

# The score at which that happens: a million, but for these.
_ROLLOVERS = {
    "entombed": 256,
    **dict.fromkeys(("frogger", "keystone_kapers", "king_kong", "tutankham"), 10**4),
    **dict.fromkeys(("carnival", "mr_do", "turmoil"), 10**5),
    "wizard_of_wor": 200_000,
    "solaris": 10**7,
    "atlantis": 10**8,
}
# For these the emulator gives 0 in place of any loss, so their scores are read from the RAM:
# each byte's address, and the worth of the number that its decimal digits spell.
_SCORE_BYTES = {
    "centipede": {116: 10_000, 117: 100, 118: 1},
    "crazy_climber": {5: 100_000, 4: 10_000, 3: 1_000, 2: 100},
}


class Rollover:
    def __init__(self, ale: ale_py.ALEInterface, game: str) -> None:
        self._ale = ale
        self._at = _ROLLOVERS.get(game, 10**6)
        self._score_bytes = _SCORE_BYTES.get(game)

    def score(self) -> int:
        """What `points_won` needs to know of the time before some frames."""
        if self._score_bytes is None:
            return 0
        ram = self._ale.getRAM().tolist()
        return sum(
            (ram[address] // 16 * 10 + ram[address] % 16) * worth
            for address, worth in self._score_bytes.items()
        )

    def points_won(self, reward: int, score_before: int) -> int:
        """`reward` is the emulator's, which is the change in the score."""
        if score_before >= 0.99 * self._at:  # a lower one falls only when the game is over
            reward = self.score() - score_before
        return reward + self._at if reward < -self._at // 2 else reward
