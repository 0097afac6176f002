# %% [markdown]
# # Censored readings
#
# ## The question
#
# Our instrument clips: a value beyond a column's lower or upper limit is reported as that limit. Such a reading
# says only "this much or less", or "this much or more". `infer` allows for that by itself. Here we
# write the model ourselves, as a pattern for any other law of the readings, and check it against the library's.
#
# ## The assumptions
#
# Those of [the first tutorial](1_first_steps.py) hold for the latents and the experiments. Besides:
#
# - Each column has a signal, a smooth function of the latents. Normal noise is added, and then the sum is clipped.
# - The limits are known, and the same in every experiment. A clipped reading equals its limit exactly.
# - Columns share no noise, and there are more of them than latents.
#
# Here are eight columns. Three have a lower limit, three an upper one, and two have both.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import pyro_crl
from pyro_crl import metrics

lower = pd.Series([-0.5] * 3 + [-np.inf] * 3 + [-1.0] * 2, index=list("abcdefgh"))
upper = pd.Series([np.inf] * 3 + [1.0] * 3 + [1.5] * 2, index=lower.index)

# %% [markdown]
# There are two latents. A drug raises the first, and heat sets the second. The first drives the second with a weight
# of 0.8, so the true graph is drug → heat. Each column reads a random direction of the two.

# %%
seed, weight = 0, 0.8
rng = np.random.default_rng(seed)
angles = rng.uniform(0, 2 * np.pi, 8)


def latents(first=0.0, second=None, rows=1000):
    cause, noise = rng.normal(size=(2, rows)) + [[first], [0]]
    return np.column_stack([cause, noise + (weight * cause if second is None else second)])


def measure(v):
    signal = v @ [np.cos(angles), np.sin(angles)]
    return pd.DataFrame(signal + 0.4 * rng.normal(size=signal.shape), columns=lower.index)


true_latents = {"control": latents(), "drug": latents(first=2.0), "heat": latents(second=2.0)}
unclipped = {name: measure(v) for name, v in true_latents.items()}
envs = {name: x.clip(lower, upper, axis=1) for name, x in unclipped.items()}

# %% [markdown]
# Over a third of the readings are clipped. An experiment can push most of a column's to a limit:

# %%
clipped = pd.DataFrame({name: (x.eq(lower) | x.eq(upper)).mean() for name, x in envs.items()})
clipped.T.round(2)

# %% [markdown]
# ## The model
#
# The library fits each column's signal $m$ and the scale $s$ of its noise. A `Noise` says how a reading $x$ follows
# from those. With $z = (x - m) / s$, ours is the Tobit model:
#
# | reading | likelihood |
# | --- | --- |
# | between the limits | the density $\varphi(z) / s$ |
# | at the lower limit | the probability $\Phi(z)$ |
# | at the upper limit | the probability $\Phi(-z)$ |


# %%
class Censored(pyro_crl.Noise):
    def __init__(self, lower, upper):
        self.lower, self.upper = (torch.tensor(list(x), dtype=torch.float64) for x in (lower, upper))

    def log_prob(self, x, signal, scale):
        low, high, z = x <= self.lower.to(x), x >= self.upper.to(x), (x - signal) / scale
        mass = torch.special.log_ndtr(torch.where(low, z, -z))
        return torch.where(low | high, mass, torch.distributions.Normal(signal, scale).log_prob(x))

    def sample(self, signal, scale):
        return torch.normal(signal, scale).clamp(self.lower.to(signal), self.upper.to(signal))


# %% [markdown]
# Four details matter:
#
# - `log_ndtr` stays finite far from the signal, where the logarithm of a `cdf` does not.
# - $z$ comes from the reading, and not from a limit. An infinite limit would spoil the gradient, even in the branch
#   of `torch.where` that is not taken.
# - The limits are float64, like the data. In float32 an upper limit of 1.1 is a little over 1.1, and no reading
#   would count as clipped there.
# - The limits go by position: one for each fitted column, in the columns' order.
#
# ## The fit

# %%
law = Censored(lower, upper)
post = pyro_crl.infer(envs, observational="control", noise=law, progress=False)
print(post)

# %% [markdown]
# It finds the true edge.
#
# ## The criticism
#
# No check fails. We also ask whether rows drawn from the fit are clipped as often as the measured ones:

# %%
drawn = {name: np.asarray(post.sample(5000, env=name, seed=0)[0]) for name in envs}
expected = pd.DataFrame(
    {name: ((x <= lower.values) | (x >= upper.values)).mean(0) for name, x in drawn.items()}, lower.index
)
(expected - clipped).T.round(2)

# %% [markdown]
# The shares agree to within 0.03. We compare with the default, which takes the limits from the heaps, and
# must also fit heavy tails and noise that columns share. As this is a simulation, we can also give the default
# the readings before they were clipped.

# %%
default = pyro_crl.infer(envs, observational="control", progress=False)
ideal = pyro_crl.infer(unclipped, observational="control", progress=False)
fits = {"Censored": post, "default": default, "default, unclipped": ideal}

# %% [markdown]
# The MCC is the correlation of the fitted latents with the true ones.


# %%
def score(fit):
    edges = fit.edges().set_index(["cause", "effect"]).probability
    return {
        "MCC": metrics.mcc(fit.latents, true_latents),
        "drug → heat": edges["drug", "heat"],
        "heat → drug": edges["heat", "drug"],
        "checks pass": fit.check().ok,
    }


scores = pd.DataFrame([score(fit) for fit in fits.values()], index=list(fits))
scores.round(2)

# %%
_, axes = plt.subplots(2, 3, figsize=(9, 5), sharex="row", layout="constrained")
for column, (title, fit) in zip(axes.T, fits.items(), strict=True):
    column[0].set_title(title)
    for i, (ax, latent) in enumerate(zip(column, ["drug", "heat"], strict=True)):
        for name, v in true_latents.items():
            ax.scatter(v[:, i], fit.latents[name][:, fit.latent_names.index(latent)], s=2, alpha=0.3, label=name)
        ax.set(xlabel=f"true {latent}", ylabel=f"fitted {latent}")
axes[0, 0].legend(markerscale=4);

# %% [markdown]
# Both recover the latents almost as well as without clipping, and both favour the true edge. The class is the true
# law and has less to learn, so it can be the surer of the two.
#
# ## Effects and saving
#
# `effects()` describes the readings, clipped as they are. Here is the drug's effect on each column, in the control's
# standard deviations, beside what an instrument without limits would have shown:

# %%
before, after = unclipped["control"], unclipped["drug"]
effects = post.effects().query("environment == 'drug'").set_index("column")[["effect", "low", "high"]]
effects["unclipped"] = (after.mean() - before.mean()) / before.std()
effects.round(2)

# %% [markdown]
# The effect on `a` is half the unclipped one, as the drug pushes that column to its limit. That on `c` is larger, as
# clipping narrows the control. The intervals don't allow for either.
#
# A saved fit holds the name of the class, and not its limits. Keep those with the file, and pass the same law again:
# `pyro_crl.load(path, noise=law)`. Without it the graph, the latents, `check()`, `effects()` and `report()` still
# work, but `sample`, `log_prob` and `attribute` don't.
# [Measurement noise](../docs/noise.md#your-own-law-of-the-readings) has the rest.
