"""What the file calls each of the modules' tensors.

The names on the left are the format, and never change. Those on the right follow the classes' attributes.
"""

from collections.abc import Mapping
from typing import TypeVar

Value = TypeVar("Value")

_MIXING, _REDUCTION = "_observation.mixing", "_observation.reduction"
MODEL = {
    "graphs.edges": "graphs",
    "graphs.log_prior": "_log_prior",
    "targets.candidates": "targets",
    "targets.log_prior": "_target_log_prior",
    "columns.mean": f"{_REDUCTION}.mean",
    "columns.scale": f"{_REDUCTION}.scale",
    "reduction.down": f"{_REDUCTION}.down",
    "reduction.up": f"{_REDUCTION}.up",
    **{f"reduction.encoder.{k}": f"{_REDUCTION}.encoder.matrices.{k}" for k in range(3)},
    **{f"reduction.decoder.{k}": f"{_REDUCTION}.decoder.matrices.{k}" for k in range(4)},
    "instruments.linear": f"{_REDUCTION}.instruments.linear",
    **{f"instruments.network.{k}": f"{_REDUCTION}.instruments.network.matrices.{k}" for k in range(3)},
    "instruments.noise": f"{_REDUCTION}.instruments.noise",
    "instruments.shared_noise": f"{_REDUCTION}.instruments.shared",
    "instruments.least_noise": f"{_REDUCTION}.instruments.floor",
    "instruments.clamped": f"{_REDUCTION}.instruments.clamped",
    "instruments.clamps": f"{_REDUCTION}.instruments.clamps",
    "instruments.limits": f"{_REDUCTION}.limits",
    "instruments.limit_effects": f"{_REDUCTION}.effects",
    "encoder.down": f"{_REDUCTION}.encoder.down",
    "encoder.linear": f"{_REDUCTION}.encoder.linear",
    **{f"encoder.network.{k}": f"{_REDUCTION}.encoder.network.matrices.{k}" for k in range(3)},
    "covariates.effects": "_observation.covariate_effects",
    "screen.loadings": f"{_REDUCTION}.loadings",
    "screen.dispersion": f"{_REDUCTION}.dispersion",
    "surface.weights": f"{_REDUCTION}.surface.weights",
    "surface.frequencies": f"{_REDUCTION}.surface.frequencies",
    "surface.code_covariance": f"{_REDUCTION}.surface.spread",
    "surface.starts": f"{_REDUCTION}.surface.starts",
    "background.loadings": f"{_REDUCTION}.surface.background",
    "background.logits": f"{_REDUCTION}.surface.state_logits",
    "background.means": f"{_REDUCTION}.surface.state_means",
    "background.scales": f"{_REDUCTION}.surface.state_scales",
    "background.root": f"{_REDUCTION}.surface.state_root",
    "screen.direct_places": f"{_REDUCTION}.places",
    "screen.direct_effects": f"{_REDUCTION}.direct",
    "screen.examples": f"{_REDUCTION}.examples",
    "flow.columns.knots": f"{_MIXING}.flow.columns.knots",
    "flow.columns.start": f"{_MIXING}.flow.columns.start",
    "flow.columns.bends": f"{_MIXING}.flow.columns.bends",
    "flow.whitening": f"{_MIXING}.flow.whitening.matrix",
    "flow.affine": f"{_MIXING}.flow.affine.matrix",
    "flow.spline.knots": f"{_MIXING}.flow.spline.knots",
    "flow.spline.start": f"{_MIXING}.flow.spline.start",
    "flow.spline.bends": f"{_MIXING}.flow.spline.bends",
    "flow.coupling.hidden": f"{_MIXING}.flow.coupling.hidden",
    "flow.coupling.output": f"{_MIXING}.flow.coupling.output",
    "graphs.flow": f"{_MIXING}.flow_of",
    "graphs.head": f"{_MIXING}.heads",
    "residual.frequencies": f"{_MIXING}.frequencies",
    "residual.scales": f"{_MIXING}.scales",
    "offsets.movable": f"{_MIXING}.movable",
    **{f"terms.{name}": f"_mechanisms.{name}" for name in ("role", "child", "parents", "units")},
}
LINEAR = {
    "coefficients": "coefficients",
    "coefficients_scale_tril": "scale_tril",
    "log_precision": "log_precision",
    "precision_shape": "shape",
    "intervened_mean": "intervened_mean",
    "intervened_log_precision": "intervened_log_precision",
    "intervened_rows": "rows",
    "curves": "curves",
}
DRAWS = {
    "draws.edges": "edges",
    "draws.weights": "weights",
    "draws.curvature": "curvature",
    "draws.intercept": "intercept",
    "draws.noise_scale": "noise_scale",
    "draws.intervened_mean": "intervened_mean",
    "draws.intervened_scale": "intervened_scale",
}
# Fields of the header.
NOTES = {
    "temperature": "temperature",
    "rows_left_out": "rows_left_out",
    "unexplained": "unexplained",
    "settled": "settled",
    "runner_up": "runner_up",
    "gain": "gain",
    "noise_was_given": "noise_was_given",
    "agreement": "agreement",
}
DIAGNOSTICS = {
    "misfit": "misfit",
    "variation": "variation",
    "dependence": "dependence",
    "contrast": "contrast",
    "flat": "flat",
    "genericity": "genericity",
}
COLUMNS = {
    "fitted_columns": "fitted",
    "given_columns": "given",
    "layer": "layer",
    "covariates": "covariates",
    "typical_total": "typical_total",
    "size_column": "size_column",
    "typical_size": "typical_size",
}
COVARIATE = {"name": "name", "levels": "levels", "means": "means", "scale": "scale"}
PROVENANCE = {"arguments": "arguments", "software": "software"}
CURVE = {"stage": "stage", "steps": "steps", "losses": "losses"}


def of_sites(sites: list[str]) -> dict[str, str]:
    """Point estimates go by the names of their Pyro sites."""
    return {site: f"weights.{site}" for site in sites}


def to_file(values: Mapping[str, Value], names: dict[str, str]) -> dict[str, Value]:
    """It raises for an attribute that has no name, so that nothing is left out of a file."""
    in_file = {attribute: name for name, attribute in names.items()}
    return {in_file[attribute]: value for attribute, value in values.items()}


def from_file(values: Mapping[str, Value], names: dict[str, str]) -> dict[str, Value]:
    return {attribute: values[name] for name, attribute in names.items() if name in values}
