"""A first look at many columns: how they vary together, and which experiments shift them alike."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..._environments.read import MIN_ROWS, SCREEN_COLUMNS
from ..._environments.records import Environments
from ..._model.graphs import MAX_FULL, MAX_LATENTS
from ..layout import Layout
from ..request import Request
from ..training import Stage, counted
from . import background, lines
from .columns import Columns
from .direct import even_odds, improved
from .shifts import Shifts
from .sums import Sums
from .table import Table

DIRECT_PASSES = 5  # a budget, as each reads all rows
# A threshold: the share of the clearest experiment's shift from which one may name a latent.
NAMING_SHARE = 0.5
SURE = 0.9  # a threshold: the probability of its target that this takes too
LEAST_NOISE = 0.02  # a threshold, for a continuous screen: the share of the median column's variance
# A threshold on the shifts' directions. Latents beyond the factors' budget pass for noise, so 20 to 50 can show as
# this few.
MANY_DIRECTIONS = 10


def may_be_screen(request: Request) -> bool:
    data = request.data
    wide = (
        len(data.columns.fitted) >= SCREEN_COLUMNS
        and request.noise is not False
        and request.own_noise is None
    )
    few = (request.knowledge.n_latents or len(request.knowledge.names)) <= MAX_FULL
    return data.columns.counts or (wide and few and bool(data.controls))


def must_be_screen(data: Environments) -> bool:
    return data.columns.counts or bool(data.replicates) or min(map(len, data.values)) < MIN_ROWS


@dataclass(frozen=True)
class Survey:
    """What the rows show before any latent is fitted to them."""

    table: Table
    columns: Columns
    sums: Sums
    shifts: Shifts
    lines: lines.Lines

    @classmethod
    def of(cls, request: Request, device: torch.device, stage: Stage) -> Self:
        data, described = request.data, request.data.columns
        table = Table.of(data, device)
        relative, controls = described.counts and described.size_column is None, table.among(data.controls)
        with counted("fitting the background", background.PASSES + DIRECT_PASSES, "pass", stage) as bar:
            columns, sums = background.fit_background(
                table.law(described.counts), table, relative, bar.update
            )
            # A large direct effect bends the factors and the depth, by more than a linear correction can undo.
            change = Shifts.of(columns, sums, table, controls).direct.to(table.known) - columns.direct
            columns = replace(columns, direct=columns.direct + change.clamp(-1, 1))
            for left in range(DIRECT_PASSES - 1, -1, -1) if columns.direct.any() else ():
                sums = columns.sums(table)
                columns = replace(columns, modes=sums.modes)
                if left:
                    columns = improved(columns, sums, table, controls & False)
                bar.update()
        with counted("finding the targets", lines.SWEEPS, "sweep", stage) as bar:
            shifts = Shifts.of(columns, sums, table, controls)
            return cls(
                table,
                columns,
                sums,
                shifts,
                lines.find_lines(shifts, request.knowledge, request.room, bar.update),
            )

    def is_screen(self, request: Request) -> bool | None:
        """Noisy columns are, if the experiments outnumber a screen's latents or some act only directly.

        None if that depends on whether they have a background.
        """
        if must_be_screen(request.data):
            return True
        if self.columns.factors.dispersion.cpu().median() < LEAST_NOISE:
            return False
        if (
            MAX_FULL < request.knowledge.experiments <= MAX_LATENTS
            and len(self.lines.directions) > MANY_DIRECTIONS
        ):
            return False  # each experiment may have a latent, and a screen has no room for so many
        errors = self.shifts.space.noise / self.shifts.rows[:, None].sqrt()
        direct = self.shifts.direct.abs() > 2 * even_odds(errors.shape[1]) * errors
        if request.knowledge.experiments > MAX_FULL or direct[self.lines.probs[:, 0] > SURE].any():
            return True
        return False if request.knowledge.n_latents else None

    def layout(self, request: Request) -> tuple[Layout, Tensor, Tensor]:
        """With the chosen targets. Also the (E, T) probabilities of all, and the latents' former places."""
        found, like = self.lines, self.table.known
        layout = request.layout(len(found.directions), like.device)
        probs = found.probs.to(like.device, torch.float64)
        choice, clarity = lines.chosen(probs), self.clarity.to(like)
        best = (clarity[:, None] * layout.candidates[choice]).amax(0)
        clear = (clarity >= NAMING_SHARE * (best * layout.candidates[choice]).sum(1)) & (probs.amax(1) > SURE)
        layout, order = replace(layout, doubtful=~clear).choosing(choice)
        return layout, probs, order

    @property
    def clarity(self) -> Tensor:
        """(E,): each shift's size in standard errors, up to a factor for each latent."""
        return self.lines.means.norm(dim=1) * self.shifts.rows.sqrt()
