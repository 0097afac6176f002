# %% [markdown]
# # First steps: from three data sets to a graph
#
# ## The question
#
# A lab has measured six markers in untreated cells, in cells given a drug, and in heated cells. Almost every marker
# moves in both experiments. The lab suspects that a few hidden variables lie behind the markers, and that each
# treatment hits one of them. What are those variables, and does one drive another?
#
# We simulate the data, so that we can mark the answer at the end. `infer` never sees the truth.

# %%
import arviz
import pandas as pd

import pyro_crl
from pyro_crl import metrics, plot

# %%
truth = pyro_crl.simulate(
    n_columns=6, rows=3000, weights=[[0, 0.9], [0, 0]], targets=[[0, 0], [1, 0], [0, 1]], seed=1
)
markers = [f"marker_{letter}" for letter in "abcdef"]
control, drug, heat = (pd.DataFrame(x, columns=markers) for x in truth.envs.values())
envs = {"control": control, "drug": drug, "heat": heat}
pd.DataFrame({name: table.mean() for name, table in envs.items()}).round(2)

# %% [markdown]
# ## The assumptions
#
# 1. The markers are one smooth, invertible function of the hidden variables, the *latents*. That function, the
#    *mixing*, is the same in every data set, or *environment*.
# 2. The latents cause one another without cycles, and share no other cause.
# 3. An experiment sets one latent, its *target*, to a new distribution that ignores the latent's usual causes.
# 4. Every latent is the target of some experiment.
#
# We need not know how many latents there are, which one an experiment hit, or what the mixing looks like.
#
# ## The model
#
# Each latent $v_j$ follows a *mechanism* $p_j(v_j \mid \text{parents})$. In environment $e$ the target's mechanism is
# replaced and the others stay:
#
# $$p^e(v) = \prod_{j \text{ a target}} \tilde p^e_j(v_j) \prod_{\text{other } j} p_j(v_j \mid \text{parents}),
# \qquad x = f(v).$$
#
# The graph, the targets and the mechanisms have priors, and the mixing $f$ is a normalizing flow.
#
# ## The fit
#
# This takes about a minute.

# %%
post = pyro_crl.infer(envs, observational="control", progress=False)
print(post)

# %% [markdown]
# A latent has no name of its own, so it borrows that of the first experiment that hit it. The edge `drug -> heat` thus
# reads: *the variable that the drug sets is a cause of the variable that heat sets.*

# %%
plot.graph(post);

# %% [markdown]
# The direction shows in the latents themselves. The drug moves both, since the change flows downstream. Heat moves only
# its own target.

# %%
plot.latents(post);

# %% [markdown]
# To learn what a latent is, see which markers respond to it.

# %%
plot.loadings(post);

# %% [markdown]
# ## The criticism
#
# The probabilities are only as good as the assumptions, so `infer` tests those that leave a trace in the data.

# %%
post.check()

# %% [markdown]
# The fit was made several times from different starts, and the good ones are ArviZ's chains. An R-hat near 1
# says that they agree.

# %%
arviz.summary(post.to_arviz(), var_names=["noise_scale"])

# %% [markdown]
# Here we can also compare with the truth. The MCC is the mean correlation of inferred and true latents, and the SHD
# counts wrong edges.

# %%
true_latents = dict(zip(envs, truth.latents.values(), strict=True))
order = metrics.match(post.latents, true_latents)
print(f"MCC {metrics.mcc(post.latents, true_latents):.3f}")
print(f"SHD {metrics.shd(post.map_graph, truth.graph, order)}")

# %% [markdown]
# ## Using the fit
#
# How strong is the edge? A latent has no unit, so the answer is in nats.

# %%
post.influence().round(2)

# %% [markdown]
# What would the markers be under both treatments at once, which nobody has tried?

# %%
x, _ = post.sample(2000, do={"drug": "drug", "heat": "heat"}, seed=0)
pd.Series(x.mean(0), markers).round(2)

# %% [markdown]
# Given an unlabelled batch of cells, which mechanism has changed? Both latents have moved in this one, but only one
# is to blame.

# %%
post.attribute(drug.sample(300, random_state=0)).round(2)

# %% [markdown]
# `post.save("fit.safetensors")` keeps the fit, and `post.report("report.html")` writes a page to share.
# [Your data](../docs/data.md) says what else `infer` takes.
