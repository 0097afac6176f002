# %% [markdown]
# # When the answer is identifiable
#
# ## The question
#
# A flow can turn any distribution into independent variables, so one data set fits every graph equally well. Which
# experiments break the tie, and what happens when ours fall short? The theorems are those of von Kügelgen et al.,
# [*Nonparametric Identifiability of Causal Representations from Unknown
# Interventions*](https://arxiv.org/abs/2306.00542), with the numbers of its
# [early version](../docs/experiments.md#what-is-identified).
#
# ## The assumptions
#
# Both theorems need an invertible mixing, smooth densities that are nowhere zero, no independences but those of the
# graph, and *perfect* interventions, which cut a target from its parents. They promise the graph, and each latent up
# to a monotone map.
#
# | | latents | experiments | the ratio that must be strictly monotone |
# | --- | --- | --- | --- |
# | Theorem 4.1 | 2 | a control, and one on each latent | of a target's new and usual densities |
# | Theorem 4.3 | any number | two on each latent, known to be a pair | of the pair's densities |
#
# Theorem 4.1 also needs *genericity*: the mechanisms must not be fine-tuned to each other.
#
# ## The model
#
# We write the system by hand, so that we can break it. A cause drives an effect, and two instruments mix them.

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_crl
from pyro_crl import metrics, plot

warnings.filterwarnings("ignore", "Failed")  # infer warns of each failed check, and we will read them ourselves
rng = np.random.default_rng(0)


def latents(cause=0.0, effect=0.0, weight=1.0, rows=3000):
    """The first two arguments are the means of the noise terms."""
    first = rng.normal(cause, size=rows)
    return np.column_stack([first, weight * first + rng.normal(effect, size=rows)])


def measure(v):
    for matrix in ([[0.8, 0.6], [-0.6, 0.8]], [[0.5, -0.9], [0.9, 0.5]]):
        v = np.tanh(v @ matrix / 2) + v @ matrix / 5
    return v


def fit(experiments, **knowledge):
    envs = {name: measure(v) for name, v in experiments.items()}
    knowledge = {"observational": "control", "n_latents": 2, "mechanisms": "linear"} | knowledge
    return pyro_crl.infer(envs, effort="quick", progress=False, **knowledge)


# %% [markdown]
# ## One experiment on each latent: Theorem 4.1
#
# Experiment A sets the cause. B sets the effect, and is perfect, so the weight is 0 there. As in the
# paper's own example, the ratio is monotone everywhere but on one line.

# %%
perfect = {"control": latents(), "A": latents(cause=2), "B": latents(effect=-2, weight=0)}
post = fit(perfect)
print(post)

# %% [markdown]
# The theorem says that only the true graph can match all three distributions. The paper's Figure 3 shows this by
# fitting each hypothesis in turn, and we can do the same with a prior that allows one graph. New rows judge the
# fits.

# %%
unseen = {"control": latents(), "A": latents(cause=2), "B": latents(effect=-2, weight=0)}


def score(forward, backward):
    prior = {("A", "B"): forward, ("B", "A"): backward}
    forced = fit(perfect, targets={"A": "A", "B": "B"}, edge_prior=prior)
    found = {name: forced.transform(measure(v)) for name, v in unseen.items()}
    log_probs = [forced.log_prob(measure(v), name) for name, v in unseen.items()]
    return {"MCC": metrics.mcc(found, unseen), "log-likelihood a row": np.mean(log_probs)}


scores = pd.DataFrame({"A → B": score(1, 0), "B → A": score(0, 1), "no edge": score(0, 0)}).T
_, panels = plt.subplots(1, 2, figsize=(7, 2), sharey=True, layout="constrained")
for ax, (name, values) in zip(panels, scores.items(), strict=True):
    ax.plot(values, values.index, "o")
    ax.set(xlabel=name, ylim=(2.5, -0.5))

# %% [markdown]
# The true graph fits best, and has the best latents. So the likelihood, which we can see, picks out the latents,
# which we can't.
#
# ## Two experiments on each latent: Theorem 4.3
#
# If two experiments share a target, the ratio of their densities depends on that latent alone. No control is needed.

# %%
doses = {"A low": latents(cause=-1.5), "A high": latents(cause=1.5)}
doses |= {"B low": latents(effect=-1.5, weight=0), "B high": latents(effect=1.5, weight=0)}
paired = fit(doses, observational=None, pairs=[("A low", "A high"), ("B low", "B high")])
print(f"MCC {metrics.mcc(paired.latents, doses):.3f}")
plot.graph(paired);

# %% [markdown]
# ## The criticism
#
# ### A soft intervention hides the edge
#
# Now B only shifts the effect, which still listens to its cause.

# %%
soft = perfect | {"B": latents(effect=-2, weight=1)}
fooled = fit(soft)
print(fooled.edges().round(2), fooled.check(), sep="\n\n")

# %% [markdown]
# The edge is gone, and no check fails. None could: take the effect *minus* the cause as the second latent, and
# these are exactly the data of two independent latents under perfect interventions. That is the variable which the
# fit found.

# %%
cause, effect = soft["control"].T
candidates = pd.DataFrame({"effect": effect, "effect − cause": effect - cause})
candidates.corrwith(pd.Series(fooled.latents["control"][:, 1])).abs().round(2)

# %% [markdown]
# With one experiment on a latent, only your knowledge of that experiment can vouch for it. A second one gives the
# checks something to compare.

# %%
both = fit(perfect | {"B soft": soft["B"]})
both.check()

# %% [markdown]
# Each finding names its check, says what was seen, and gives a remedy. After a failure, don't trust the
# probabilities. A note is a caution, and leaves `check().ok` true.
#
# ### A missing experiment
#
# Without B, nothing pins the second latent down: any mixture of it with the first would do as well, and the edge comes
# and goes with that choice. This failure can be seen.

# %%
fit({name: perfect[name] for name in ("control", "A")}).check()

# %% [markdown]
# So when you plan a study, put a perfect intervention on every latent, and two where you can.
# [Checking a fit](../docs/checks.md) lists what each check measures.
