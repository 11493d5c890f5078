"""Seeds a rank's generators for each place in a run."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from instep._recovery.rounds import Rounds
from instep._state import generators
from instep._state.generators import Bases


class Seeds:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.own: Bases = generators.draw_bases(device)
        self.common: Bases = self.own  # rank 0's, once the ranks have agreed

    def agree(self, rounds: Rounds, saved: Sequence[Bases] | None, is_common: bool) -> list[Bases]:
        """Collective. Returns every rank's bases. A rank keeps its own unless it ``is_common``."""
        drawn = rounds.gather(self.own)
        bases = generators.bases_for(saved or drawn, rounds.size)
        self.common, self.own = bases[0], bases[0 if is_common else rounds.rank]
        return bases

    def for_step(self, step: int) -> None:
        generators.seed(self.own, step, self._device)

    def for_place(self, *place: object) -> None:
        """For the script's code outside the steps."""
        generators.seed(self.own, generators.number_for(*place), self._device)

    def for_micro_batch(self, number: int) -> None:
        """As any rank would."""
        generators.seed(self.common, number, self._device)
