# %% [markdown]
# # The model in Pyro
#
# ## The question
#
# The model behind `infer` fits on one screen of Pyro. Why not write it down and call `SVI`? We do so here, watch it
# give confident answers that depend on the seed, and see what `infer` does about that. You should know Pyro's
# [enumeration](https://pyro.ai/examples/enumeration.html).
#
# ## The assumptions
#
# There are two latents with linear Gaussian mechanisms, two columns and no noise. Environment 0 is observational,
# and each of the others sets one latent. We call the target of environment 1 the first latent, which costs nothing,
# as latents have no order. That leaves three hypotheses: no edge, 1 → 2 and 2 → 1.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import transforms
from pyro.infer import SVI, TraceEnum_ELBO
from pyro.infer.autoguide import AutoDelta

import pyro_crl
from pyro_crl import metrics, plot

plt.style.use("tableau-colorblind10")

STEPS = 400
NAMES = ["no edge", "1 → 2", "2 → 1"]
GRAPHS = torch.tensor([[[0, 0], [0, 0]], [[0, 1], [0, 0]], [[0, 0], [1, 0]]])
TARGETS = torch.tensor([[False, False], [True, False], [False, True]])

# %% [markdown]
# The truth is 1 → 2, and the mixing bends the plane.

# %%
truth = pyro_crl.simulate(rows=1000, weights=[[0, 1.2], [0, 0]], targets=TARGETS, mixing="warp", seed=3)
v, x = (torch.tensor(np.stack(list(part.values()))).float() for part in (truth.latents, truth.envs))
x = (x - x.mean((0, 1))) / x.std((0, 1))

_, panels = plt.subplots(1, 2, figsize=(8, 3.5), layout="constrained")
for ax, values, title in zip(panels, (v, x), ("the latents", "what we measure"), strict=True):
    for e, rows in enumerate(values):
        ax.scatter(*rows.T, s=3, alpha=0.5, label=f"environment {e}")
    ax.set_title(title)
panels[0].legend(markerscale=4);

# %% [markdown]
# ## The model
#
# With weights $W$ and independent noise terms $u$, the latents solve $v = W^\top v + u$. An intervention clears its
# target's column of $W$ and gives that noise term a new mean and scale. So each environment's latents are a
# Gaussian, and the rows are that Gaussian seen through a flow.


# %%
def model(x, flow):
    pyro.module("flow", torch.nn.ModuleList(flow))
    graph = pyro.sample("graph", dist.Categorical(torch.ones(3)), infer={"enumerate": "parallel"})
    weights = pyro.sample("weights", dist.Normal(0.0, 2.0).expand([2, 2]).to_event())
    # Row 0 is each latent's usual noise term, and row 1 that under intervention.
    means = pyro.sample("means", dist.Normal(0.0, 3.0).expand([2, 2]).to_event())
    scales = pyro.sample("scales", dist.LogNormal(0.0, 1.0).expand([2, 2]).to_event())

    with pyro.plate("environments", 3, dim=-2), pyro.plate("rows", x.shape[1], dim=-1):
        hit = TARGETS[:, None]
        mean, scale = torch.where(hit, means[1], means[0]), torch.where(hit, scales[1], scales[0])
        edges = weights * GRAPHS[graph] * ~hit[..., None, :]
        total = torch.linalg.inv(torch.eye(2) - edges.mT)  # from the noise terms to the latents
        spread = total * scale[..., None, :]
        latents = dist.MultivariateNormal((total @ mean[..., None])[..., 0], spread @ spread.mT)
        pyro.sample("x", dist.TransformedDistribution(latents, [layer.inv for layer in flow]), obs=x)


# %% [markdown]
# Pyro sums the graph out exactly, and the guide makes a point estimate of the rest.


# %%
def fit(x, flow):
    pyro.clear_param_store()
    guide = AutoDelta(pyro.poutine.block(model, hide=["graph"]))
    elbo = TraceEnum_ELBO(max_plate_nesting=2)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.03, "lrd": 0.1 ** (1 / STEPS)}), elbo)
    for _ in range(STEPS):
        svi.step(x, flow)
    probs = elbo.compute_marginals(model, guide, x, flow)["graph"].probs
    return pd.Series(probs.detach().numpy(), NAMES)


# %% [markdown]
# ## The fit
#
# First the easy case. Given the latents themselves, the model finds the graph.

# %%
pyro.set_rng_seed(0)
observed = fit(v, flow=[])
observed.round(3)

# %% [markdown]
# Now the measurements, with one flow for all three graphs. We fit it from four seeds, and score the latents by
# their mean correlation with the true ones, the MCC.


# %%
def attempt(seed):
    pyro.set_rng_seed(seed)
    flow = [layer for _ in range(2) for layer in (transforms.householder(2), transforms.spline_coupling(2))]
    probs = fit(x, flow)
    latents = transforms.ComposeTransform(flow[::-1])(x).detach()
    return {**probs, "MCC": metrics.mcc(latents.numpy(), v.numpy())}


shared = pd.DataFrame([attempt(seed) for seed in range(4)]).rename_axis("seed")
shared.round(3)

# %% [markdown]
# ## The criticism
#
# The runs are confident, and they disagree. Our small flow is partly to blame for the poor latents, but the
# confidence has another cause. The ELBO's gradient weighs each graph by its current probability. With 3,000 rows,
# whichever graph leads after the first steps has a weight of almost 1. From then on the flow is trained for that
# graph alone, which widens the lead. The "posterior" records who got ahead first.
#
# It does not help to train the flow without a graph, freeze it and score the graphs on its latents. The flow's own
# error then looks like an edge.
#
# ## What `infer` does
#
# 1. It warms up several flows with a free distribution for each environment, so that no graph has a head start.
# 2. It fits a **saturated** model, with a weight for every pair of latents in both directions. That holds every
#    graph, so none starves. SVI trains the flows under it, unless they already fit as well as they can.
# 3. It gives the flow's error parameters of its own, and integrates them out by a Laplace approximation.
# 4. Only then does it enumerate the graphs, each with its evidence under that approximation.

# %%
fits = [pyro_crl.infer(truth.envs, effort="quick", seed=seed, progress=False) for seed in range(4)]
rows = [{"1 → 2": post.edge_probs[0, 1], "MCC": metrics.mcc(post.latents, truth.latents)} for post in fits]
staged = pd.DataFrame(rows).rename_axis("seed")
staged.round(3)

# %%
post = fits[0]
plot.training(post);

# %% [markdown]
# The result is still a Pyro model and its guide, and any handler works on them. Here we draw the graph and the
# mechanisms from the posterior, and new rows from those.

# %%
draw = pyro.poutine.trace(post.guide).get_trace()
new_rows = pyro.poutine.replay(post.model, trace=draw)(rows=500)
print(post.graphs[draw.nodes["graph"]["value"]], new_rows.shape)

# %% [markdown]
# [The Pyro model](../docs/model.md) lists the sites, and [How inference works](../docs/inference.md) has the details.
