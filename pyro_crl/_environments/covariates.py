"""What is known of each row beside its measurements: its covariates, its replicate and its size."""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .tables import listing, plain_name

# A threshold: whole numbers with no more distinct values than this are categories, such as batch numbers.
NUMBERED_LEVELS = 20
MOST_LEVELS = 200  # a budget, as each level has an effect on every column


@dataclass(frozen=True)
class Covariate:
    """A number is standardised. A category has a column for each of its ``levels``, less that level's share.

    So a row of zeros is an average one.
    """

    name: Hashable
    levels: tuple[str, ...] | None
    means: tuple[float, ...]
    scale: float

    @classmethod
    def of(cls, values: pd.Series, environment: np.ndarray, names: Sequence[Hashable]) -> Self:
        """From all rows, and the places of their environments among ``names``."""
        values, name = _complete(values.infer_objects()), plain_name(values.name)
        if is_numeric_dtype(values) and not is_bool_dtype(values):
            x = _numbers(values)
            if (x != x.round()).any() or values.nunique() > NUMBERED_LEVELS:
                if x.std() > 0 and (pd.Series(x).groupby(environment).nunique() == 1).all():
                    raise _confounded(name, names)
                return cls(name, None, (float(x.mean()),), float(x.std()) or 1.0)
        codes, levels = pd.factorize(_as_text(values))
        if len(levels) > min(MOST_LEVELS, len(values) / 5):
            raise ValueError(
                f"The covariate {name!r} has {len(levels):,} different values, too many for categories. Convert it "
                "to numbers if it holds some, or leave it out."
            )
        if (part := _parts(codes, environment)).any():
            raise _confounded(
                name, [names[e] for e in np.flatnonzero(part != np.bincount(part).argmax()).tolist()]
            )
        return cls(name, tuple(levels), tuple((np.bincount(codes) / len(codes)).tolist()), 1.0)

    def encode(self, values: pd.Series) -> np.ndarray:
        """(rows, len(means)). A level that the fit did not see is taken for an average one."""
        values = _complete(values.infer_objects())
        if self.levels is None:
            return (_numbers(values)[:, None] - self.means) / self.scale
        codes = pd.Index(self.levels).get_indexer(_as_text(values))
        if (codes < 0).any():
            unseen = listing(values[codes < 0].unique().tolist())
            warnings.warn(
                f"The fit did not see {unseen} in {self.name!r}, and takes that as average.", stacklevel=5
            )
        return ((codes[:, None] == np.arange(len(self.levels))) - np.array(self.means)) * (
            codes[:, None] >= 0
        )


def covariate_names(covariates: object, size_column: Hashable, env_column: Hashable) -> list[Hashable]:
    if covariates is None:
        covariates = []
    if isinstance(covariates, str) or not isinstance(covariates, Iterable):
        raise ValueError(f"covariates={covariates!r} is not a list. Pass a list of the columns' names.")
    names = list(dict.fromkeys(map(plain_name, covariates)))
    if env_column is not None and env_column in (*names, size_column):
        raise ValueError(
            f"{env_column!r} is the experiment's label, so as a covariate or a size it would explain every experiment "
            "away. Pass it as env_column= alone."
        )
    return names


def replicates_of(values: pd.Series, environment: np.ndarray) -> tuple[np.ndarray, bool]:
    """A number for each row's replicate, and whether the same ones recur in all environments, as donors do.

    Those are a covariate as well. Rows that are each alone in theirs share nothing, and get no numbers.
    """
    codes, levels = pd.factorize(_as_text(_complete(values.infer_objects(), "column of replicates")))
    recurring = 1 < len(levels) <= min(MOST_LEVELS, len(values) / 5) and not _parts(codes, environment).any()
    return codes if pd.Series(environment * len(levels) + codes).duplicated().any() else codes[:0], recurring


def _parts(codes: np.ndarray, environment: np.ndarray) -> np.ndarray:
    """A label for each environment. Two can be compared only if a chain of shared levels gives them the same."""
    count = environment[-1] + 1
    shared = coo_array((np.ones(len(codes)), (environment, count + codes)), (count + codes.max() + 1,) * 2)
    return np.asarray(connected_components(shared, directed=False)[1][:count])


def sizes_of(values: pd.Series) -> np.ndarray:
    sizes = pd.to_numeric(values.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
    if len(odd := values[~(np.isfinite(sizes) & (sizes > 0))].tolist()):
        raise ValueError(
            f"The size column {values.name!r} has {len(odd)} values that are not positive numbers, such as {odd[0]!r}. "
            "Pass size factors and not their logarithms, or drop those rows."
        )
    return sizes


def _complete(values: pd.Series, role: str = "covariate") -> pd.Series:
    if missing := int(values.isna().sum()):
        raise ValueError(
            f"The {role} {values.name!r} has {missing} missing values. Fill them in, or drop those rows."
        )
    return values


def _numbers(values: pd.Series) -> np.ndarray:
    x = pd.to_numeric(values.astype(object), errors="coerce").to_numpy(float)
    if not np.isfinite(x).all():
        odd = values[~np.isfinite(x)].tolist()[0]
        raise ValueError(f"The covariate {values.name!r} has values such as {odd!r}. Pass finite numbers.")
    return x


def _as_text(values: pd.Series) -> np.ndarray:
    """1 and 1.0 are one level."""
    codes, levels = pd.factorize(values)
    whole = [
        int(level) if isinstance(level, float) and level.is_integer() else level for level in levels.tolist()
    ]
    return np.array([str(level) for level in whole], object)[codes]


def _confounded(name: Hashable, environments: Sequence[Hashable]) -> ValueError:
    return ValueError(
        f"The covariate {name!r} is the experiment's label again: it tells {listing(environments)} from the other "
        "environments, so their effects can't be told from its own. Leave it out, or add controls with its values."
    )
