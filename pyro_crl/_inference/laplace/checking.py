"""Trying a user's subclass of the model on a few made-up rows, so that it fails before any fitting."""

import torch

from ..._model.families import terms_of
from ..._model.flow import MarginalFlow
from ..layout import Layout
from ..mode import Mode
from ..rows import Rows
from ..svi import Batch
from .expansion import Laplace
from .mixture import CoefficientPrior
from .saturated import Saturated

ROWS = 7  # of each environment


def check_sites(layout: Layout) -> None:
    name, n, like = layout.model.__name__, layout.n, layout.log_prior
    codes = Rows.split(list(torch.randn(len(like), ROWS, n).to(like.device)))
    terms, curves = terms_of("linear", n).to(like).start()
    values = {"unmixing": torch.eye(n, n + 1).to(like), "curves": curves}
    mode = Mode(MarginalFlow(1, n).to(like.device), values, terms, layout)
    try:
        laplace = Laplace.at(Saturated.of(mode, codes, layout.movable), values, {})
        if not laplace.local.value.isfinite():
            raise ValueError(
                f"With its sites at the centres of their priors, where a fit starts, {name} gives rows no density. "
                "Make its scales positive there, and give noise_law all real numbers."
            )
        _check_discrete(laplace)
        CoefficientPrior.of(laplace.saturated, laplace.prior)
        Batch([mode] * 2, layout.certain.expand(2, -1, -1), codes).elbo(codes.batch(ROWS), codes.sizes)
    except (TypeError, RuntimeError, AttributeError, IndexError, KeyError) as error:
        cause = str(error).partition("\n")[0]  # Pyro adds a table of all sites
        raise ValueError(
            f"{name} failed on made-up rows ({type(error).__name__}: {cause}). Its methods must return what they add "
            "together with what super() returns. They must broadcast over leading dimensions, declare a site's own "
            "dimensions with to_event, and not branch on a site's value."
        ) from error


def _check_discrete(laplace: Laplace) -> None:
    """The likelihood is expanded once, so a discrete site may only choose among priors."""
    saturated, (shared, own) = laplace.saturated, laplace.flat
    values = laplace.values_at((shared + torch.randn_like(shared) / 10, own + torch.randn_like(own) / 10))
    for name in saturated.space.levels:
        each = {saturated.log_likelihood(values | {name: torch.full_like(values[name], k)}) for k in (0, 1)}
        if values[name].dim() or len(each) > 1:
            raise ValueError(
                f"The discrete site {name!r} of {saturated.layout.model.__name__} can't be fitted. Such a site must be "
                "a single shared number that only sets other sites' priors. For an effect that may be absent, give "
                "its size a MixtureSameFamily prior of a narrow and a wide normal."
            )
