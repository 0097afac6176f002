"""The table of studies: what each fits, on which draws, and what it should reach."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pyro_crl import Simulation

from . import goals
from .goals import (
    NO_FALSE_LINK,
    brier,
    calibrated,
    count,
    gigabytes,
    mcc,
    over,
    right,
    seconds,
    share,
    shd,
    sure_and_true,
)
from .scores import calibration, designs, images, links, paper, predictions, screens, tunnel
from .scores.recovery import against_supervision, by_ranks, fit_and_score, with_pairs
from .study import Goal, Result, Study
from .systems import clean, doubtful, files, flawed, scenes
from .systems import screens as simulated_screens

Run = Callable[[int, Path], Result]
Score = Callable[[Simulation], Result]


def simulated(system: Callable[..., Simulation], score: Score = fit_and_score, **changes: Any) -> Run:
    return lambda draw, _: score(system(draw, **changes))


def published(stem: str, score: Score = fit_and_score) -> Run:
    return lambda draw, folder: score(files.published(folder / f"{stem}_{draw}.npz"))


def draws(first: int, number: int) -> range:
    return range(first, first + number)


def of_calibration(
    system: Callable[..., Simulation], numbers: range, aims: Sequence[Goal], **changes: Any
) -> Study:
    return Study(
        simulated(system, calibration.fit_and_claim, **changes), numbers, aims, report=calibration.report
    )


CURVED = [mcc(0.97), share("found", "links", 0.85), NO_FALSE_LINK]
THIN = [mcc(0.92), over("max", "false_edge", most=0.9)]
SURE = [sure_and_true(0.9, "edge"), sure_and_true(0.9, "target")]
CALIBRATED = [calibrated(0.05), brier(0.065), sure_and_true(0.95, "edge"), goals.RIGHTLY_DISMISSED]
OTHER_LINKS = over("max", "other_link", most=0.7)

STUDIES = {
    # Linear mechanisms, and each layout of the experiments
    "bivariate": Study(
        published("bivariate"),
        range(5),
        [right(5), mcc(0.99), over("min", "mcc", 0.95), seconds(90)],
        "published",
    ),
    "paper": Study(paper.run, draws(1000, 20), [right(19), mcc(0.99)], report=paper.figure_3),
    "no_edge": Study(
        simulated(clean.no_edge), draws(2000, 20), [right(18), count("false_edge > 0.9", most=1)]
    ),
    "weak_edge": Study(simulated(clean.weak_edge), draws(3000, 10), [right(8)]),
    "mlp_mixing": Study(published("mlp_mixing"), range(5), [mcc(0.98), shd(1), seconds(180)], "published"),
    "doses": Study(
        simulated(clean.doses),
        draws(7000, 5),
        [right(4), *CURVED, count("n_found", 4), over("mean", "targets", 0.95)],
    ),
    "double_targets": Study(
        simulated(clean.double_targets, partial(fit_and_score, max_targets=2)),
        draws(8000, 12),
        [right(10), *CURVED, over("mean", "targets", 0.9)],
    ),
    "soft": Study(
        simulated(clean.soft, links.soft),
        draws(82_000, 20),
        [
            share("placed", "experiments", 0.95),
            over("sum", "denied", most=0),
            over("sum", "invented", most=0),
        ],
    ),
    "ten_latents": Study(simulated(clean.usual, n=10), draws(9000, 5), [mcc(0.98), shd(2), seconds(300)]),
    "twenty_latents": Study(
        simulated(clean.usual, n=20),
        draws(10_000, 3),
        [mcc(0.95), over("median", "edge_auroc", 0.95), seconds(900), gigabytes(4)],
    ),
    "fifty_latents": Study(
        simulated(clean.usual, n=50, rows=2000),
        draws(12_000, 2),
        [mcc(0.95), shd(5), NO_FALSE_LINK, seconds(1800), gigabytes(8)],
    ),
    # Other mechanisms
    "nonlinear": Study(
        simulated(clean.usual, by_ranks, n=3, mechanisms="location_scale"),
        draws(4000, 10),
        [right(9), mcc(0.985)],
    ),
    "nonlinear_six": Study(
        simulated(clean.usual, by_ranks, n=6, mechanisms="location_scale"),
        draws(16_000, 5),
        [right(4), *CURVED],
    ),
    "non_gaussian": Study(simulated(clean.non_gaussian, by_ranks), draws(5000, 10), [right(9), mcc(0.985)]),
    "product": Study(simulated(clean.product, by_ranks), draws(15_000, 5), [right(4), *CURVED]),
    "paired": Study(simulated(clean.paired, with_pairs), draws(6000, 5), [right(4), *CURVED]),
    "location_scale": Study(
        published("location_scale", by_ranks), range(5), [*THIN, over("sum", "found", 6)], "published"
    ),
    "nearly_deterministic": Study(simulated(clean.nearly_deterministic, by_ranks), draws(30_200, 8), THIN),
    # Calibration
    "calibration": of_calibration(
        doubtful.small,
        draws(20_000, 150),
        [calibrated(0.04), sure_and_true(0.95, "edge"), brier(0.095), seconds(25)],
    ),
    "calibration_noisy": of_calibration(
        doubtful.small, draws(21_000, 20), SURE, n_columns=10, measurement_noise=0.3
    ),
    "calibration_nonlinear": of_calibration(
        doubtful.small,
        draws(22_000, 60),
        [calibrated(0.06), goals.BEATS_THE_PRIOR, sure_and_true(0.93, "edge"), sure_and_true(0.9, "target")],
        mechanisms="location_scale",
    ),
    "calibration_spare": of_calibration(doubtful.spare, draws(23_000, 20), SURE),
    "calibration_five": of_calibration(doubtful.large, draws(30_000, 20), CALIBRATED, n=5),
    "calibration_ten": of_calibration(doubtful.large, draws(31_000, 8), CALIBRATED, n=10),
    "seeds": Study(links.seeds, range(5), [goals.STEADY]),
    "unlinked": Study(
        lambda draw, _: links.unlinked(clean.no_edge(draw, 200_000 if draw // 2 % 2 else 10_000)),
        draws(32_000, 20),
        [
            over("max", "link", most=0.5),
            *(count(f"verdict == 'unlinked' and rows == {rows}", 9) for rows in (10_000, 200_000)),
        ],
    ),
    # Noise and other flaws
    "noisy": Study(
        simulated(clean.noisy, against_supervision),
        draws(12_000, 5),
        [count("n_found", 4), goals.short_of_supervision("mcc_observational", 0.03), shd(2)],
    ),
    "noisy_weak": Study(
        simulated(clean.noisy_weak, against_supervision),
        draws(13_000, 5),
        [goals.short_of_supervision("mcc_observational", 0.05), over("max", "false_edge", most=0.95)],
    ),
    "noisy_wide": Study(
        simulated(clean.noisy, n_columns=1000), draws(14_000, 3), [mcc(0.95), seconds(600), gigabytes(4)]
    ),
    "noisy_missing": Study(
        simulated(clean.noisy, missing=0.15), draws(12_000, 5), [count("n_found", 4), shd(2)]
    ),
    "imperfect": Study(
        links.imperfect,
        draws(33_000, 50),
        [goals.NO_FALSE_LINK_OF_TWO, *map(goals.links_found, flawed.FLAWS)],
    ),
    "imperfect_quick": Study(
        partial(links.imperfect, effort="quick"),
        [draw for draw in draws(33_000, 50) if not flawed.has_edge(draw)],
        [goals.NO_FALSE_LINK_OF_TWO],
    ),
    # The light tunnel
    "light_tunnel": Study(
        tunnel.as_measured,
        draws(11_000, 5),
        [
            over("min", "mcc", 0.84),
            over("median", "mcc_pooled", 0.88),
            count("shd == 0", 4),
            over("max", "polarisers", most=0.2),
            OTHER_LINKS,
            over("min", "distinct_targets", 5),
            seconds(300),
            goals.RIGHT_SIGNS,
        ],
        "light_tunnel",
        tunnel.report,
    ),
    "light_tunnel_null": Study(
        tunnel.with_null, draws(11_000, 5), [over("max", "null_targets", most=0.5)], "light_tunnel"
    ),
    # Its first ten draws were looked at in tuning.
    "light_tunnel_edge": Study(
        tunnel.with_edge, draws(35_000, 20), [over("min", "polarisers", 0.9), OTHER_LINKS], "light_tunnel"
    ),
    "five_edges": Study(
        tunnel.five_edges,
        draws(34_000, 2),
        [over("min", "found", 4), over("max", "false_link", most=0.8)],
        "tunnel_five_edges",
    ),
    # Screens
    "papalexi": Study(
        screens.papalexi,
        draws(1, 3),
        [
            over("min", "pathway", 0.9),
            over("min", "smad4", 0.9),
            over("max", "inert", most=1),
            over("min", "escape", 0.1),
            over("max", "escape", most=0.45),
            seconds(300),
            goals.RIGHT_SIGNS,
        ],
        "screens",
    ),
    "tapseq": Study(
        screens.tapseq, draws(10, 5), [over("max", "targeted", most=1), over("min", "lowered", 12)], "screens"
    ),
    "screen": Study(
        simulated(simulated_screens.screen, screens.simulated),
        draws(80_000, 10),
        [
            count("n_found", 10),
            goals.short_of_supervision("mcc", 0.04),
            over("mean", "placed", 0.95),
            over("mean", "auroc", 0.9),
            share("edges_found", "links", 2 / 3),
            over("max", "false_edge", most=0.8),
        ],
    ),
    "screen_weak": Study(
        simulated(simulated_screens.weak, screens.against_clustering),
        draws(81_000, 5),
        [calibrated(0.05, "target"), goals.BEATS_CLUSTERING],
    ),
    "screen_large": Study(
        screens.large,
        [50, 500],
        [over("max", "seconds", most=1800), gigabytes(4), goals.growth("seconds"), goals.growth("gigabytes")],
    ),
    "screen_designs": Study(
        designs.simulated,
        draws(84_000, 50),
        [
            count("worst_error <= 0.95", 48),
            *(count(f"worst_error < 0.5 and kind == '{kind}'", 9) for kind in ("balanced", "named wells")),
        ],
    ),
    "papalexi_halves": Study(
        designs.papalexi_halves,
        draws(300, 3),
        [over("sum", "opposed", most=0), over("min", "pathway", 0.95)],
        "screens",
    ),
    "bbbc021": Study(
        designs.bbbc021,
        draws(1, 2),
        [over("max", "outliers", most=0.05), over("min", "precision", 0.85), over("min", "recall", 0.4)],
        "screens",
    ),
    # Images
    "balls": Study(
        images.balls,
        draws(200, 3),
        [count("n_found", 3), over("min", "mcc", 0.975), over("max", "shd", most=0)],
        "published",
    ),
    "scenes": Study(
        images.usual,
        draws(103_002, 15),
        [
            count("n_found", 13),
            *map(goals.scene_mcc, scenes.SCENES),
            share("found", "links", 0.85),
            NO_FALSE_LINK,
        ],
    ),
    "scenes_spare": Study(images.spare, draws(101_007, 9), [count("n_found", 9), over("min", "targets", 1)]),
    "scenes_split": Study(images.split, draws(102_000, 10), [count("latents > 0", most=0)]),
    "image_files": Study(images.from_files, [20_000, 100_000], [gigabytes(4)]),
    # The checks
    "split": Study(
        links.split, draws(24_000, 10), [over("max", "false_edge", most=0.9), count("latents > 0", most=0)]
    ),
    "well_specified": Study(
        simulated(clean.well_specified, calibration.fit_and_claim),
        draws(25_000, 20),
        [count("not ok", most=2)],
    ),
    # The limit of the invariance check was chosen with draws 26,005 to 26,009 in view, so five others stand for them.
    "misspecified": Study(
        links.misspecified,
        [*draws(26_000, 5), *draws(26_025, 5), *draws(26_010, 10)],
        [count(f"kind == '{kind}' and (not ok or false_edge <= 0.9)", 4) for kind in flawed.VIOLATIONS],
    ),
    "common_cause": Study(
        links.common_cause,
        draws(29_000, 20),
        [over("max", "false_edge", most=0.9), count("targets == 1", 18), count("confounded > 0.5", 12)],
    ),
    "genericity": Study(
        simulated(clean.genericity, links.genericity), draws(27_000, 4), [count("noted == (alpha == 2)", 4)]
    ),
    # Using a fit
    "effects": Study(
        predictions.effects,
        draws(28_000, 10),
        [*goals.INFLUENCES, over("sum", "attributed", 18), count("energy_sample < energy_added", 10)],
    ),
    "intervals": Study(
        predictions.intervals, draws(84_000, 16), [*goals.COVERAGE, over("mean", "false", most=0.02)]
    ),
    "next_experiment": Study(
        simulated(doubtful.with_further_experiments, predictions.next_experiment),
        draws(85_000, 30),
        [goals.BEATS_CHANCE],
    ),
}
