"""Whether a fit's effects and loadings agree with the shifts that a glance at the data shows."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from pyro_crl import Posterior

from ..study import Result

PLAIN = 0.5  # standard deviations
MOST_MOVED = 10


def agreement(post: Posterior, envs: Mapping[Hashable, pd.DataFrame], control: Hashable) -> Result:
    """Of each experiment's most moved columns, the least loading is given as a share of its latent's largest."""
    effects = post.effects().pivot(index="environment", columns="column", values="effect")
    usual, loadings, shares = envs[control], post.loadings().abs(), []
    shifts = pd.DataFrame({e: (envs[e].mean() - usual.mean()) / usual.std() for e in effects.index}).T[
        effects.columns
    ]
    plain = shifts.abs().gt(PLAIN).to_numpy() & np.isfinite(shifts.to_numpy())
    for e, j in np.argwhere(post.target_probs > 0.5):
        moved = shifts.loc[post.environments[e]].abs().replace(np.inf, 0).nlargest(MOST_MOVED)
        # A sensor that the experiment leaves alone is among the ten only for want of others.
        moved = moved[moved > min(PLAIN, moved.max() / 4)]
        shares.append(loadings.iloc[:, j][moved.index].min() / loadings.iloc[:, j].max())
    wrong = np.sign(shifts.to_numpy()) != np.sign(effects.to_numpy())
    return {
        "shifts": int(plain.sum()),
        "wrong_signs": int(wrong[plain].sum()),
        "least_loading": float(min(shares)),
    }
