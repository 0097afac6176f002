"""Which experiments are on which line, with the posterior of the directions and the covariates' effects given that."""

from copy import copy, deepcopy
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from .errors import Errors
from .line_model import BROAD, LENGTHS, SIGNS, STRENGTHS, expected_variance, pick
from .options import BOTH_LENGTHS, SIGNED, Options, Prediction
from .regression import Regression
from .shifts import Shifts

NONE, ABSENT = -1, -2  # in place of a line: of an experiment without one, and of one that is being moved


class LineFit:
    """Each group's regression has the features 1, the covariates and the lines. The first lines have names.

    Attributes:
        lines, strengths: (E,).
        reaches: (E,), the squared length of what its line gives each experiment.
        variances: (groups, E), with which each experiment is in the regressions.
        lengths: (features, groups), the scales of the coefficients' priors.
    """

    def __init__(self, shifts: Shifts, named: int, controls: list[int], rng: np.random.Generator) -> None:
        """No experiment is on a line. If each had its own, their scatter could never be learned.

        The baseline starts at the controls. From among the experiments it would take the controls for outliers.
        """
        size = len(shifts.design)
        self.shifts, self.named, self.rng, self.design = (
            shifts,
            named,
            rng,
            np.c_[np.ones(size), shifts.design],
        )
        self.first = self.design.shape[1]  # the place of the first line among the features
        self.lines, self.strengths, self.reaches = np.full(size, NONE), np.ones(size), np.zeros(size)
        self.lengths = np.full((self.first + named, 2), BROAD**0.5)
        self.errors, self.variances = Errors.least(shifts), shifts.errors + BROAD
        self.variances[:, controls] = shifts.errors[:, controls]
        self._refit()
        self.redraw()

    def copied(self) -> Self:
        other = copy(self)
        for name in ("lines", "strengths", "reaches", "lengths", "variances", "fits"):
            setattr(other, name, deepcopy(getattr(self, name)))
        return other

    @property
    def sizes(self) -> np.ndarray:
        """The number of experiments on each line."""
        return np.bincount(self.lines[self.lines >= 0], minlength=len(self.lengths) - self.first)

    @property
    def clarity(self) -> np.ndarray:
        """Each direction's squared length in its own errors, beyond what those alone would give."""
        each = [(fit.mean**2).sum(1) / fit.covariance.diagonal() for fit in self.fits]
        return np.asarray((each - self.shifts.dimensions).sum(0)[self.first :])

    def remove(self, e: int) -> None:
        self._weigh(e, -1)
        self.lines[e] = ABSENT

    def restore(self, e: int, line: int) -> None:
        """Undo :meth:`remove`."""
        self.lines[e] = line
        self._weigh(e, 1)

    def options(self, e: int) -> Options:
        """Of an absent experiment."""
        places = (2 * self.lines + (self.strengths < 0))[self.lines >= 0]
        signs = np.bincount(places, minlength=2 * (len(self.lengths) - self.first)).reshape(-1, 2)
        counts = signs + np.where(signs == signs.max(1, keepdims=True, initial=0), *SIGNS)
        prior = np.log(counts / counts.sum(1, keepdims=True))[..., None] + STRENGTHS.log_probs
        each = zip(self.fits, self.shifts.groups, self.errors.shared, self.errors.departures, strict=True)
        predictions = [
            Prediction.of(fit, self.design[e], group, e, shared[e], departure)
            for fit, group, shared, (departure,) in each
        ]
        return Options.of(predictions, prior.reshape(len(signs), len(SIGNED)), signs.sum(1) > 0)

    def place(self, e: int, line: int, options: Options) -> None:
        """Draw an absent experiment's strength on this line, or if it is the first there the line's lengths."""
        feature, self.strengths[e], self.reaches[e] = self.first + line, 1.0, 0.0
        if line != NONE and (self.lines == line).any():
            self.strengths[e] = SIGNED[pick(options.joined[line], self.rng)]
            self.reaches[e] = self.strengths[e] ** 2 * sum(
                (fit.mean[feature] ** 2).sum() for fit in self.fits
            )
        elif line != NONE:
            lengths = self._drawn_lengths(options.lengths)
            self.lengths = np.r_[self.lengths[:feature], [lengths], self.lengths[feature + 1 :]]
            self.reaches[e] = lengths @ lengths
            for fit, variance in zip(self.fits, self._prior_variances[:, feature], strict=True):
                fit.reset(feature, variance)
        self.lines[e] = line
        features, own = self._features(e), self.errors.variances(self.reaches, slice(e, e + 1))[:, 0]
        for g, (fit, group) in enumerate(zip(self.fits, self.shifts.groups, strict=True)):
            left, whole = group.shifts[e] - features @ fit.mean, own[g] + features @ fit.covariance @ features
            expected = expected_variance(left @ left, whole, self.errors.shared[g, e], group.dimensions)
            self.variances[g, e] = own[g] * expected / whole
        self._weigh(e, 1)

    def keep(self, kept: list[int]) -> None:
        """Only these lines, each with strengths whose geometric mean is 1 in size."""
        lines = np.full_like(self.lines, NONE)
        for new, old in enumerate(kept):
            if (on := self.lines == old).any():
                usual, lines[on] = np.exp(np.log(abs(self.strengths[on])).mean()), new
                self.strengths[on] /= usual
                self.lengths[self.first + old] *= usual
        self.lines, self.reaches = lines, self.reaches * (lines != NONE)
        self.lengths = np.r_[self.lengths[: self.first], self.lengths[self.first :][kept]]
        self._refit()

    def redraw(self) -> None:
        """The scale of each feature's coefficients; and then those of the errors, given a draw of the coefficients."""
        dimensions, grid = self.shifts.dimensions, LENGTHS.values**2 / self.shifts.dimensions.clip(min=1)
        for feature, unit in list(enumerate(np.eye(len(self.lengths))))[1:]:
            before, centres = self._prior_variances[:, feature], [each[feature] for each in self._centres]
            doubts = np.array([[fit.covariance[feature, feature]] for fit in self.fits])
            squares = np.array(
                [[((fit.mean[feature] - at) ** 2).sum()] for fit, at in zip(self.fits, centres, strict=True)]
            )
            ratios = 1 + (1 / doubts - 1 / before[:, None]).clip(min=0) * grid
            logits = (squares / doubts**2 * grid / ratios - dimensions * np.log(ratios)) / 2
            # A covariate may have no effect at all.
            prior = BOTH_LENGTHS if feature >= self.first else np.add.outer(*[LENGTHS.log_probs] * 2)
            self.lengths[feature] = self._drawn_lengths(np.add.outer(*logits) + prior)
            changes = 1 / self._prior_variances[:, feature] - 1 / before
            for fit, centre, change in zip(self.fits, centres, changes, strict=True):
                fit.add(unit, centre, change)
        self._refit()

        features, each = self._features(slice(None)), zip(self.fits, self.shifts.groups, strict=True)
        squares = np.stack(
            [
                ((group.shifts - features @ fit.draw(group.dimensions, self.rng)) ** 2).sum(1)
                for fit, group in each
            ]
        )
        self.errors = self.errors.redrawn(squares, self.reaches, self.rng)
        self.variances = expected_variance(
            squares, self.errors.variances(self.reaches), self.errors.shared, dimensions
        )
        self._refit()

    def coefficients(self, strengths: np.ndarray) -> list[np.ndarray]:
        """For each group, the covariates' effects and then the directions, for lines with these (E, n) strengths."""
        other, found = copy(self), []
        other.lengths = np.full((self.first + strengths.shape[1], 2), BROAD**0.5)
        other._refit(np.c_[self.design, strengths])
        for fit, group in zip(other.fits, self.shifts.groups, strict=True):
            noise = group.dimensions * fit.covariance.diagonal() / ((fit.mean**2).sum(1) + 1e-300)
            fit.mean[self.first :] *= 1 - noise[self.first :, None].clip(max=1)  # James and Stein's estimate
            found.append(fit.mean[1:])
        return found

    @property
    def _prior_variances(self) -> np.ndarray:
        """(groups, features). The baseline's is broad in every coordinate."""
        variances = self.lengths.T**2 / self.shifts.dimensions.clip(min=1)
        variances[:, 0] = BROAD
        return np.asarray(variances)

    @property
    def _centres(self) -> list[np.ndarray]:
        """The priors' means. The shifts are less the covariates' estimated effects, so there no effect is not 0."""
        return [np.pad(-each, ((1, len(self.lengths) - self.first), (0, 0))) for each in self.shifts.effects]

    def _drawn_lengths(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(LENGTHS.values[list(divmod(pick(logits.ravel(), self.rng), len(logits)))])

    def _features(self, e: int | slice) -> np.ndarray:
        on = self.lines[e, None] == np.arange(len(self.lengths) - self.first)
        return np.concatenate([self.design[e], on * self.strengths[e, None]], -1)

    def _weigh(self, e: int, sign: int) -> None:
        features = self._features(e)
        for fit, group, variances in zip(self.fits, self.shifts.groups, self.variances, strict=True):
            fit.add(features, group.shifts[e], sign / variances[e])

    def _refit(self, features: np.ndarray | None = None) -> None:
        features, self.fits = (
            self._features(slice(None)) if features is None else features,
            list[Regression](),
        )
        each = zip(self.shifts.groups, self.variances, self._prior_variances, self._centres, strict=True)
        for group, variances, prior, centres in each:
            within = block_diag(0, group.information, np.diag(0 * prior[self.first :]))
            fit = Regression.of(
                features, group.shifts, variances, within + np.diag(1 / prior), centres / prior[:, None]
            )
            self.fits.append(fit)
