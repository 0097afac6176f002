"""Mechanisms whose coefficients drift, as those of the model on which the graphs are weighed.

Each weight, and each coefficient of a further term, has a normal drift that all environments and graphs share. It
stands for errors of the flow that the residual layer misses. Without it those pass for edges, given 10,000 rows an
environment.
"""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from .curved import Curved
from .linear import OFFSET_SCALE, WEIGHT_DRIFT, active
from .scm import SCM
from .sites import PriorHook, Sites, sample
from .terms import Terms

# A mixing whose n² slopes drift by s between environments is curved within them too, and that acts as an error in each
# latent. A quadratic would give it (n s)² / 8 of a noise term's variance. Flows that fall short leave about this share.
LATENT_ERROR = 1 / 3
# A tolerance. Such a drift hides any effect that the prior expects, and a far wider one magnifies the rounding in the
# information until that is not positive definite.
WIDEST_DRIFT = 30.0
RATIO_SCALE = 1.8  # the standard deviation of the log-ratio of two precisions that are drawn from their prior


class Relative(Curved):
    """A latent has no units of its own, so each usual mechanism is given a precision of 1 and an intercept of 0.

    A target's precision is then the ratio of two draws from the prior, and its mean is the difference of two.
    """

    def intervened(self, prior: PriorHook) -> Sites:
        precision = sample(prior, "intervened_precision", dist.LogNormal(0 * self.ones, RATIO_SCALE), 1)
        scale = OFFSET_SCALE * (1 + 1 / precision).sqrt()
        mean = sample(prior, "intervened_mean", dist.Normal(0.0, scale), 1)
        return {"intervened_precision": precision, "intervened_mean": mean}


class Drifting(Relative):
    """The sites ``weight_drift`` and ``curve_drift`` add to the coefficients, whatever the graph.

    ``unevenness`` is the spread of the logarithm of the codes' error variance, where the model leaves that out.
    """

    def __init__(self, terms: Terms, unevenness: float) -> None:
        super().__init__("flow", terms)
        self.unevenness = unevenness

    def drift(self, prior: PriorHook, sites: Sites, scales: Tensor) -> Sites:
        """A weight drifts by a share of its child's spread, as a flow can add a parent to a latent wherever that
        latent's intervention has no rows. An error in one latent also fakes effects between that one's neighbours.

        A code's error grows with the signal, and passes the shape of one latent's law on to the others. So terms drift
        by its share of the variance of their latents' residuals, and weights by as much of that as changes along a
        curved surface.
        """
        terms, shares = self.terms, error_shares(sites)
        effects = sites["coefficients"][:, :-1].hypot(terms.by_edge(sites["curves"]).T)
        spurious, uneven = spurious_effects(effects, scales), self.unevenness * shares.outer(shares).sqrt()
        weights = (WEIGHT_DRIFT / terms.units[1, :, None].abs()).hypot(uneven).hypot(spurious)
        bends = (spurious[terms.child] * terms.parents).amax(1)
        curves = terms.drift.hypot(bends[:, None] * terms.drift / terms.drift[:, :1])
        curves = curves.hypot(terms.largest(shares)[:, None])
        return {
            "weight_drift": sample(prior, "weight_drift", dist.Normal(0.0, weights), 2),
            "curve_drift": sample(prior, "curve_drift", dist.Normal(0.0, curves), 2),
        }

    def latents(self, parameters: Sites, graph: Tensor, targeted: Tensor) -> SCM:
        weights, curves = parameters["coefficients"], parameters["curves"]
        drifted = {
            "coefficients": weights * active(graph) + pad(parameters["weight_drift"], (0, 1)),
            "curves": curves * self.terms.acting(graph)[..., None] + parameters["curve_drift"],
        }
        return super().latents(parameters | drifted, torch.ones_like(self.ones).diag() == 0, targeted)


def error_variances(sites: Sites) -> Tensor:
    """(n,): what the codes' error adds to each usual residual's variance of 1."""
    linear, weights = sites["unmixing"][:, :-1], sites["coefficients"][:, :-1]
    return ((linear - weights @ linear) @ sites.get("code_error", linear[:, :0])).square().sum(1)


def error_shares(sites: Sites) -> Tensor:
    """(n,): the share of each usual residual's variance that is the codes' error."""
    variances = error_variances(sites)
    return variances / (1 + variances)


def spurious_effects(effects: Tensor, scales: Tensor) -> Tensor:
    """The (n, n) prior scale of the effects that errors in the latents fake.

    If k is measured with an error of variance r, a path j → k → i passes for a shortcut j → i of r times the product of
    its fitted effects. A fork j ← k → i leaves as much covariance between the residuals of j and i, of which each
    direction takes half. An edge k → i leaves r times its effect between the residuals of k and i, as the child tells
    of its parent's error, and half of that passes for i → k.

    ``effects`` has a row for each child, and ``scales`` is that of each latent's drift.
    """
    errors, squares = LATENT_ERROR * (len(scales) * scales).square(), effects.square()
    passed = squares * errors.square()
    return (passed @ (squares + squares.T / 4) + passed.T / 4).sqrt().clamp(max=WIDEST_DRIFT)
