"""From the diagnostics to what a user should be told."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .record import Record
from .text import PAPER, describe, headlines, named, wrap

# Thresholds of the checks, as docs/checks.md lists them. They change what is reported, and never a probability.
MOST_UNEXPLAINED = 0.05  # of a column's variance
MOST_MISFIT = 0.2  # standard deviations
MOST_TARGET_MISFIT = 0.4  # of an experiment's change in its target, or else of a standard deviation
MOST_VARIATION = 0.1  # of a noise term between environments, in its standard deviations
MOST_DEPENDENCE = 0.1  # a multiple correlation, which explains 1% of a target's variance
LEAST_AGREEMENT = 0.9  # between two chains' versions of a latent, as a rank correlation within environments
NOTED_RANGE, MOST_RANGE = 0.5, 0.9  # of a probability over chains: for a note, and for a failure
LEAST_CONTRAST = 0.05  # nats a row, as from a shift of 0.3 standard deviations
NOTED_FLAT_SHARE = 0.05  # of the observational rows
NOTED_GENERICITY = 0.08  # as a Kolmogorov distance


@dataclass(frozen=True)
class Finding:
    """What one check found. If it has not ``failed``, it is a note."""

    check: str
    failed: bool
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{'Failed' if self.failed else 'Note'} ({self.check}): {self.message} {self.remedy}"


@dataclass(frozen=True)
class Verdict:
    """The findings of all checks, failures first. A check that has nothing to say is not among them."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not any(finding.failed for finding in self.findings)

    @property
    def targets_ok(self) -> bool:
        """Whether no check failed that bears on which experiment hit which latent."""
        return not any(finding.failed and finding.check == "targets" for finding in self.findings)

    @property
    def graph_ok(self) -> bool:
        """Whether no check failed that bears on the graph. It rests on the targets, so all do."""
        return self.ok

    def __bool__(self) -> bool:
        return self.ok  # or `if post.check():` would pass a failure

    def __repr__(self) -> str:
        return "\n".join(map(wrap, [*headlines(self.targets_ok, self.graph_ok), *map(str, self.findings)]))


def judge(record: Record) -> Verdict:
    checks = _targets, _fit, _coverage, _invariance, _perfect_interventions, _stability, _genericity
    findings = (found for check in (checks if record.n else checks[:2]) for found in check(record))
    return Verdict(sorted(findings, key=lambda found: not found.failed))


def _targets(record: Record) -> Iterator[Finding]:
    """A misfit that is small beside what an experiment does to its target leaves that target clear."""
    found, chains = record.diagnostics, record.program.chains
    left = np.maximum(found.misfit, np.max(np.array(found.variation)[:, : record.n], axis=1, initial=0))
    own = np.sqrt(2 * np.sum(found.contrast, axis=1).clip(min=0))
    if worst := _above("experiment", left - MOST_TARGET_MISFIT * own.clip(min=1), 0, record.environments):
        yield Finding(
            "targets",
            True,
            f"The targets leave much of what happened in {worst} unexplained.",
            "Pass max_targets=2 or a larger n_latents; or leave out an experiment that was measured in another way.",
        )
    each = [
        (guide.target_logits.exp()[..., None] * record.program.model.targets).sum(1).numpy()
        for guide in chains
    ]
    if worst := _above("experiment", np.ptp(each, axis=0).max(1, initial=0), MOST_RANGE, record.environments):
        yield Finding(
            "targets",
            True,
            f"Different starts disagree about the target of {worst}.",
            f"{_more(record)} may settle it.",
        )


def _fit(record: Record) -> Iterator[Finding]:
    shares, misfit = np.array(record.notes.unexplained), np.array(record.diagnostics.misfit)
    if worst := _above("column", shares, MOST_UNEXPLAINED, record.columns.fitted):
        yield Finding(
            "fit",
            True,
            f"The latents leave up to {min(shares.max(), 1):.0%} of a column unexplained ({worst}). This fit "
            "has no measurement noise, and may turn it into false edges.",
            "Pass noise=True, leave out noisy or unrelated columns with columns=, or raise n_latents.",
        )
    if worst := _above("experiment", misfit, MOST_MISFIT, record.environments):
        yield Finding(
            "fit",
            True,
            f"Held-out rows of {worst} are unlike the model's, in the worst by at least a shift of "
            f"{misfit.max():.2f} standard deviations. The limit is {MOST_MISFIT}.",
            "Try more latents or max_targets=2; or leave out an experiment that was measured in another way.",
        )


def _invariance(record: Record) -> Iterator[Finding]:
    sizes = np.array(record.diagnostics.variation)[:, : record.n]
    if sizes.max() > MOST_VARIATION:
        yield Finding(
            "invariance",
            True,
            f"A latent changed in an experiment that did not target it ({_places(record, sizes, MOST_VARIATION)}), "
            f"in the worst case by at least {sizes.max():.2f} standard deviations. The limit is {MOST_VARIATION}.",
            "If an experiment may hit two latents, pass max_targets=2. Otherwise look for a hidden common cause, "
            "or for instruments that changed between experiments.",
        )


def _perfect_interventions(record: Record) -> Iterator[Finding]:
    sizes = np.array(record.diagnostics.dependence)
    if sizes.max() > MOST_DEPENDENCE and record.program.model._interventions.cuts:
        yield Finding(
            "perfect interventions",
            True,
            f"A target still depends on latents that it does not cause ({_places(record, sizes, MOST_DEPENDENCE)}), "
            f"with a multiple correlation of at least {sizes.max():.2f}. The limit is {MOST_DEPENDENCE}.",
            "Of the experiments on that latent, leave out any that may shift it without cutting it from its causes; or "
            'pass interventions="soft".',
        )


def _stability(record: Record) -> Iterator[Finding]:
    remedy, names = _more(record), [f"latent {name!r}" for name in record.latent_names]
    agreement, spread = (
        np.array(record.notes.agreement)[: record.n],
        np.ptp(record.program.edges.numpy(), axis=0)[: record.n, : record.n],
    )
    if worst := _above("latent", -agreement, -LEAST_AGREEMENT, record.latent_names):
        message = f"Different starts give versions of {worst} that correlate only {agreement.min():.2f}."
        yield Finding("stability", True, message, f"{remedy} may settle it.")
    if spread.max() > NOTED_RANGE:
        message = f"Different starts disagree about the edges {describe(spread > NOTED_RANGE, names)}."
        yield Finding("stability", bool(spread.max() > MOST_RANGE), message, f"{remedy} may settle it.")
    if not record.notes.settled:
        yield Finding(
            "stability", False, "The search ended before it settled on a graph.", f"{remedy} may help."
        )


def _coverage(record: Record) -> Iterator[Finding]:
    found = record.best_targets, record.diagnostics.contrast, record.diagnostics.flat
    targets, contrast, flat = (np.array(each)[:, : record.n] for each in found)
    targeted, names = targets.any(0), record.latent_names
    if record.n < len(record.all_names):
        yield Finding(
            "coverage",
            False,
            "The rows also vary in ways that no experiment targets. That background may cause some latents, or pass on "
            "their effects, which leaves more of the graph undecided.",
            "To see it as latents, pass n_latents=; to identify it, add an experiment on it.",
        )
    if missed := _above("latent", np.where(targeted, 0, 1), 0, names):
        yield Finding(
            "coverage",
            True,
            f"No experiment targets {missed}. Neither such a latent nor the graph is identified, even between the "
            "other latents.",
            "Add an experiment on it; or, if it is only noise or from unrelated columns, pass a smaller n_latents.",
        )
    twins = (targets.T[:, None] == targets.T).all(-1).sum(0) * targeted
    if together := _above("latent", twins, 1, names):
        message = f"The {together} are only ever targeted together, so they can't be told apart."
        yield Finding("coverage", True, message, "Add an experiment on one of them alone.")
    if weak := _above("latent", np.where(targeted, -contrast.max(0), -np.inf), -LEAST_CONTRAST, names):
        yield Finding(
            "coverage",
            True,
            f"The experiments on {weak} change it too little to identify it: by under {LEAST_CONTRAST} nats a row.",
            "Add a stronger one.",
        )
    share = np.where(targets, flat, np.inf).min(0)
    share[~targeted] = 0
    if worst := _above("latent", share, NOTED_FLAT_SHARE, names):
        yield Finding(
            "coverage",
            False,
            f"On up to {share.max():.0%} of the usual rows, the experiments on {worst} hardly tell one value of it "
            f"from the next, against condition (4.1) of {PAPER}. There it is identified only by the mixing's "
            "smoothness.",
            "An experiment that shifts it further would help.",
        )


def _genericity(record: Record) -> Iterator[Finding]:
    distance = record.diagnostics.genericity
    probable = record.program.edges.mean(0).max() > 0.5 and record.observational is not None
    if (
        probable
        and record.program.model._interventions.cuts
        and distance is not None
        and distance < NOTED_GENERICITY
    ):
        yield Finding(
            "genericity",
            False,
            f"The fit nearly violates the genericity condition (4.2) of {PAPER}, whose two laws differ by "
            f"{distance:.2f}: the edge is very weak, or the experiments are fine-tuned to it. So its direction rests "
            "on the kind of mechanism, and not on Theorem 4.1.",
            "A further experiment on the cause, of another strength, would settle it.",
        )


def _more(record: Record) -> str:
    return "More rows" if record.effort == "thorough" else 'More rows or effort="thorough"'


def _above(kind: str, values: np.ndarray, limit: float, names: Sequence[Hashable]) -> str:
    """The names whose values pass the limit, the worst first; empty if none does."""
    return named(kind, (names[i] for i in np.argsort(-values, kind="stable") if values[i] > limit))


def _places(record: Record, sizes: np.ndarray, limit: float) -> str:
    """Of (E, n) sizes: the worst environment of each of the three worst latents that pass the limit."""
    worst = [j for j in np.argsort(-sizes.max(0))[:3] if sizes[:, j].max() > limit]
    return ", ".join(
        f"latent {record.latent_names[j]!r} in experiment {record.environments[sizes[:, j].argmax()]!r}"
        for j in worst
    )
