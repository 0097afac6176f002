# %% [markdown]
# # Your own mechanism, and prior knowledge
#
# ## The question
#
# A signal drives a response that saturates, as in many dose curves, and the noise has heavy tails. We know this
# much from the field, and we know which experiment hit which variable. How do we tell `infer`?
#
# ## The assumptions
#
# Those of [the first tutorial](1_first_steps.py) hold. Besides, a latent is a sum of saturating functions of its
# parents, plus Laplace noise. Here is such a system, seen through a nonlinear mixing.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro.distributions as dist

import pyro_crl
from pyro_crl import metrics, plot

rng = np.random.default_rng(0)


def latents(signal=0.0, response=None, rows=3000):
    first, noise = rng.laplace(scale=0.7, size=(2, rows)) + [[signal], [0]]
    return np.column_stack([first, noise + (2 * np.tanh(2 * first) if response is None else response)])


def measure(v):
    mixed = v @ [[0.8, 0.6], [-0.6, 0.8]]
    return pd.DataFrame(np.tanh(mixed / 2) + mixed / 4, columns=["absorbance", "fluorescence"])


def experiments():
    return {"control": latents(), "agonist": latents(signal=1.5), "clamp": latents(response=1.5)}


true_latents, unseen = experiments(), experiments()
envs = {name: measure(v) for name, v in true_latents.items()}

# %% [markdown]
# ## The model
#
# A latent is $w \cdot \text{parents} + b + \sigma u$. The library fits $w$, $b$ and $\sigma$, and a `Mechanism`
# gives the law of $u$. It has two methods: one names the weights, and the other builds a distribution from them.


# %%
class Saturating(pyro_crl.Mechanism):
    def shapes(self, n):
        return {"height": (n,), "log_slope": (n,)}

    def law(self, parents, height, log_slope):
        effects = 2 * height * (log_slope.exp() * parents).tanh()
        return dist.Laplace(effects.sum(-1), 0.7)


# %% [markdown]
# `parents` has an entry for each of the n latents, which is 0 for those that are no parent, and for all in an
# intervention. So one formula serves every graph. The weights have standard normal priors, and start near 0. Any
# number of leading dimensions may come with the arguments, as all graphs and modes are fitted at once: sum over
# the last one only.
#
# Prior knowledge goes in as arguments. `targets` names the latents. `edge_prior` says that we think the signal
# likely to drive the response, and feedback unlikely. A 0 would forbid an edge, and a 1 require it.

# %%
knowledge = {
    "observational": "control",
    "targets": {"agonist": "signal", "clamp": "response"},
    "edge_prior": {("signal", "response"): 0.7, ("response", "signal"): 0.1},
}

# %% [markdown]
# ## The fit

# %%
post = pyro_crl.infer(envs, mechanisms=Saturating, progress=False, **knowledge)
print(post)

# %% [markdown]
# To see the fitted mechanism, hold the signal at each of several quantiles and draw the response.

# %%
held = [post.sample(1000, do={"signal": q}, seed=0)[1] for q in np.linspace(0.01, 0.99, 25)]
_, ax = plt.subplots(figsize=(5, 3.5), layout="constrained")
ax.scatter(*post.latents["control"].T, s=2, alpha=0.3, label="control rows")
ax.plot(*np.median(held, axis=1).T, color="black", label="median under intervention")
ax.set(xlabel="signal", ylabel="response")
ax.legend();

# %%
plot.influence(post);

# %% [markdown]
# ## The criticism
#
# A formula of your own is one more assumption. The checks test it like the others:

# %%
post.check()

# %% [markdown]
# The note is due to the Laplace noise. In its tails a shift multiplies the density by a constant, so there the
# experiments say little about a latent.
#
# Was the class worth writing? We compare with linear mechanisms on new rows. The likelihood needs no truth, so you
# can do this on your own data. A nonlinear mechanism defines a latent only up to a monotone map, so the MCC
# compares ranks.


# %%
def score(fit):
    found = {name: fit.transform(measure(v)) for name, v in unseen.items()}
    log_probs = [fit.log_prob(measure(v), name) for name, v in unseen.items()]
    return {"log-likelihood a row": np.mean(log_probs), "MCC": metrics.mcc(found, unseen, method="spearman")}


linear = pyro_crl.infer(envs, mechanisms="linear", progress=False, **knowledge)
scores = pd.DataFrame({"Saturating": score(post), "linear": score(linear)})
scores.round(3)

# %% [markdown]
# The class recovers the latents a little better. The likelihoods are nearly equal, as the linear fit makes up for its
# mechanisms elsewhere: its mixing bends, and it takes some of the agonist's rows to have escaped, though none did.
#
# A saved fit holds the weights and no code. Pass the class again to get all of it back:
# `pyro_crl.load(path, mechanisms=Saturating)`. Without the class, the graphs and latents still open.
#
# If you have no formula in mind, the default, `mechanisms="auto"`, lets each edge be any smooth curve.
# [Experiments and prior knowledge](../docs/experiments.md) has the rest.
