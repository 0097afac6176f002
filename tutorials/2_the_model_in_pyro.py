# %% [markdown]
# # The model in Pyro
#
# ## The question
#
# Where do the probabilities of `infer` come from? Here we write a small version of its model in plain Pyro, enumerate
# the graphs, and arrive at nearly the same numbers. Then we change the library's own model. You should know Pyro's
# [enumeration](https://pyro.ai/examples/enumeration.html).
#
# ## The assumptions
#
# There are two latents with linear Gaussian mechanisms, two columns and no noise. Environment 0 is observational,
# and each of the others sets one latent. We call the target of environment 1 the first latent, which costs nothing,
# as latents have no order. That leaves three hypotheses: no edge, 1 → 2 and 2 → 1.

# %%
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import TraceEnum_ELBO
from scipy.optimize import minimize
from torch.autograd.functional import hessian, jacobian

import pyro_crl

NAMES = ["no edge", "1 → 2", "2 → 1"]
TARGETS = torch.tensor([[False, False], [True, False], [False, True]])

# %% [markdown]
# The mixing is a rotation and a gentle bend. With 500 rows an environment, a weak edge leaves real doubt.


# %%
def measure(weight, seed):
    truth = pyro_crl.simulate(rows=500, weights=[[0, weight], [0, 0]], targets=TARGETS, mixing="linear", seed=seed)
    x = torch.tensor(np.stack(list(truth.envs.values())))
    x = x + 0.5 * x.flip(-1).tanh()
    return (x - x.mean((0, 1))) / x.std((0, 1))  # (environments, rows, columns)


x = measure(0.3, seed=10)

# %% [markdown]
# ## The model
#
# We don't know the mixing, so its inverse gets a prior: a Gaussian process, as a sum of random cosines, and then a
# linear map. A row's density needs the logarithm of that map's Jacobian determinant.

# %%
pyro.set_rng_seed(0)
FREQUENCIES, PHASES = torch.randn(2, 40).double() / 1.5, 2 * torch.pi * torch.rand(40).double()


def unmix(x, bends, linear):
    angles, bends = x @ FREQUENCIES + PHASES, bends * (2 / 40) ** 0.5
    slopes = torch.eye(2) - (angles.sin()[..., None, :] * FREQUENCIES) @ bends
    volume = slopes[..., 0, 0] * slopes[..., 1, 1] - slopes[..., 0, 1] * slopes[..., 1, 0]
    return (x + angles.cos() @ bends) @ linear, volume.clamp(min=1e-30).log() + linear.det().abs().log()


# %% [markdown]
# We could now sample a graph and run SVI, but that fails. The ELBO's gradient weighs each graph by its current
# probability, so the mixing is trained for whichever graph leads early, which widens the lead. The result is
# confident, and depends on the seed.
#
# So the model is **saturated**: it has both weights, $w_{1 \to 2}$ and $w_{2 \to 1}$. Each graph is this model with
# some of them at 0. A latent is its weight times the other latent, plus a noise term of variance 1. An intervention
# cuts it from the other, and gives it a new mean and scale.


# %%
def normal(name, scale, *shape):
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event())


def saturated(x):
    weights = normal("weights", 5.0, 2)
    intercepts = normal("intercepts", 10.0, 2)
    means, log_scales = normal("means", 10.0, 2), normal("log_scales", 1.0, 2)  # of the targets
    z, log_det = unmix(x, normal("bends", 1.0, 40, 2), normal("linear", 10.0, 2, 2))
    with pyro.plate("environments", 3, dim=-2), pyro.plate("rows", x.shape[1], dim=-1):
        hit = TARGETS[:, None]
        mean = torch.where(hit, means, intercepts + (z * weights).flip(-1))
        pyro.sample("latents", dist.Normal(mean, (log_scales * hit).exp()).to_event(1), obs=z)
        feedback = 1 - weights.prod() * ~hit.any(-1)  # the Jacobian of the cycle, where nothing cuts it
        pyro.factor("volume", log_det + feedback.abs().log())


# %% [markdown]
# ## The fit
#
# We start at a straight mixing, whose latents lie along the directions that tell each experiment from the control.


# %%
def initial_values(x):
    linear = torch.linalg.solve(x[0].T.cov(), (x[1:].mean(1) - x[0].mean(0)).T)
    linear = linear / (x[0] @ linear).std(0)
    means, zeros = x.mean(1) @ linear, torch.zeros(2)
    values = {"weights": zeros, "intercepts": means[0], "means": means[1:].diagonal(), "log_scales": zeros}
    return values | {"bends": torch.zeros(40, 2), "linear": linear}


# %% [markdown]
# Newton's method finds the mode. The Laplace approximation is the Gaussian with the curvature there, and the weights'
# block of its covariance has everything else integrated out, the mixing included.


# %%
def laplace(x):
    start = initial_values(x)

    def loss(flat):
        parts = flat.split([value.numel() for value in start.values()])
        sites = {name: part.view_as(start[name]) for name, part in zip(start, parts, strict=True)}
        return -pyro.poutine.trace(pyro.condition(saturated, sites)).get_trace(x).log_prob_sum()

    mode = minimize(
        lambda flat: loss(torch.tensor(flat)).item(),
        torch.cat([value.flatten() for value in start.values()]).numpy(),
        method="trust-exact",
        jac=lambda flat: jacobian(loss, torch.tensor(flat)).numpy(),
        hess=lambda flat: hessian(loss, torch.tensor(flat), vectorize=True).numpy(),
        tol=0.01,
    )
    return torch.tensor(mode.x[:2]).float(), torch.tensor(mode.hess).inverse()[:2, :2].float()


estimate, covariance = laplace(x)
pd.DataFrame({"estimate": estimate, "standard error": covariance.diagonal().sqrt()}, NAMES[1:]).round(2)

# %% [markdown]
# A latent's sign is arbitrary, and so is a weight's. With the latents in hand, 1,000 rows would give a standard error
# of about 0.03. The rest is doubt about the mixing, which a frozen flow would ignore.
#
# ## The graphs
#
# The prior on the weights was all but flat, so the data now amount to one Gaussian measurement of them. An edge is
# faint, ordinary or very strong, with the [priors of `infer`](../docs/model.md). Its weight is normal, and so can be
# integrated out exactly. Pyro sums over the rest.

# %%
EDGES = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])


def graphs(estimate, covariance):
    graph = pyro.sample("graph", dist.Categorical(torch.tensor([0.5, 0.25, 0.25])), infer={"enumerate": "parallel"})
    size = pyro.sample("size", dist.Categorical(torch.tensor([0.475, 0.475, 0.05])), infer={"enumerate": "parallel"})
    scales = torch.tensor([0.2, 1.0, 5.0])[size, None] * EDGES[graph]
    law = dist.MultivariateNormal(0 * estimate, covariance + torch.diag_embed(scales**2))
    pyro.sample("estimate", law, obs=estimate)


def posterior(estimate, covariance):
    marginals = TraceEnum_ELBO(max_plate_nesting=0).compute_marginals(graphs, lambda *_: None, estimate, covariance)
    return pd.Series(marginals["graph"].probs, NAMES)


posterior(estimate, covariance).round(2)

# %% [markdown]
# ## The comparison
#
# The library's model also allows each environment to drift and to have offsets, which ours does not. To compare like
# with like, a subclass gives all prior mass to the smallest scale of both.


# %%
class Steady(pyro_crl.Model):
    def prior(self, name, default):
        if name in ("drift_scale", "offset_scale"):
            return dist.Categorical(logits=-1000.0 * torch.arange(len(default.probs)))
        return default


# %% [markdown]
# Here are three systems, each fitted in all three ways. The prior would give each edge 0.25.

# %%
rows = {}
for seed, weight in enumerate([0.0, 0.3, 1.0], 9):
    x = measure(weight, seed)
    rows[weight, "plain Pyro"] = posterior(*laplace(x))[1:].tolist()
    for method, model in {"infer, steady": Steady, "infer": pyro_crl.Model}.items():
        post = pyro_crl.infer(list(x), model=model, mechanisms="linear", progress=False)
        rows[weight, method] = [post.edge_probs[0, 1], post.edge_probs[1, 0]]
compared = pd.DataFrame(rows, NAMES[1:]).T.rename_axis(["true weight", "method"])
compared.round(2)

# %% [markdown]
# The first two are close. By default `infer` is less sure of the weak edge, because 500 rows can't rule out a small
# drift, and a drift could look like that edge.
#
# Our version needs a gentle mixing. On `simulate`'s usual ones, the cosines alone can't reach the latents, and it gives
# confident wrong graphs. So `infer` first trains a normalizing flow by SVI, and leaves the cosines only that flow's
# error. It also finds the targets, which we were given. [How inference works](../docs/inference.md) has the steps.
#
# Its result is a Pyro model and guide too, and any handler works on them. Here we draw the graph and the mechanisms
# from the posterior, and new rows from those.

# %%
draw = pyro.poutine.trace(post.guide).get_trace()
new_rows = pyro.poutine.replay(post.model, trace=draw)(rows=500)
print(post.graphs[draw.nodes["graph"]["value"]], new_rows.shape)

# %% [markdown]
# ## A model of your own
#
# `infer` reads the trace of `pyro_crl.Model`, as `laplace` above read that of `saturated`. So a subclass can change a
# prior, as `Steady` did, or add a site, and needs no code for inference.
#
# Suppose that the experiments were run on other days than the control, and that all latents were noisier on one day
# and quieter on the other. We give each experiment a `width`, by which it multiplies all noise terms.


# %%
class NoisyDays(pyro_crl.Model):
    def environment_sites(self, sites, targeted):
        return super().environment_sites(sites, targeted) | {"width": pyro.sample("width", dist.LogNormal(0.0, 0.5))}

    def noise_transforms(self, sites, targeted):
        width = torch.where(sites["environments"][:, None] == 0, 1.0, sites["width"])
        return [*super().noise_transforms(sites, targeted), dist.transforms.AffineTransform(0.0, width[..., None])]


# %% [markdown]
# In these data the widths are 1.4 and 0.7, and the first latent causes the second.

# %%
noise = torch.randn(3, 2000, 2) * torch.tensor([1.0, 1.4, 0.7])[:, None, None] + 3 * TARGETS[:, None]
cause, effect = noise[..., 0], noise[..., 1] + 0.8 * noise[..., 0] * ~TARGETS[:, 1:]
days = list(torch.stack([cause + 0.5 * effect, effect - 0.3 * cause], -1))
post = pyro_crl.infer(days, model=NoisyDays, mechanisms="linear", progress=False)
print(pyro.poutine.trace(post.model).get_trace().nodes["width"]["value"][1:, 0])
post.links()

# %% [markdown]
# The widths are found, and the doubt about them is part of the edge's probability.
# [Changing the model](../docs/own_model.md) lists the methods that a subclass may override.
