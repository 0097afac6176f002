"""The model's log-likelihood to second order, from each row's scores in every site."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.func import grad_and_value, vmap

from ..._model.sites import Sites
from ..rows import Blocks
from ..traces import log_density, row_sites, single
from .gaussian import Expansion, add_gram, mirrored
from .saturated import VALUES_AT_ONCE, Saturated

INFORMATION_ROWS = 24_000  # a budget: enough for ten times the most parameters. The gradient takes all rows
ROUGH_ROWS = 5000, 5  # likewise for a step: the least rows, and those for each parameter
# A tolerance, added to the diagonal of a sum in single precision to keep it positive definite.
ROUNDING = 1e-4
LAYERS = ("unmixing", "residual", "code_error")  # the mixing's sites, which act linearly


@torch.no_grad()
def expand(saturated: Saturated, values: Sites, in_offsets: bool = True, rough: bool = False) -> Expansion:
    """The information is the sum of the rows' outer products of scores.

    Those in the offsets take a pass back through the flow, and can be left at 0. A ``rough`` information, from fewer
    rows and in single precision, is enough to take a step.
    """
    (shared, own), codes = saturated.space.flat(values), saturated.codes
    rows = (
        min(INFORMATION_ROWS // 2, max(ROUGH_ROWS[0], ROUGH_ROWS[1] * len(shared)))
        if rough
        else INFORMATION_ROWS
    )
    most, like = rows // len(own), own.float() if rough else own
    value, in_shared, in_own = own.new_zeros(()), torch.zeros_like(shared), torch.zeros_like(own)
    among_shared = like.new_zeros(len(shared), len(shared))
    between, among_own = (like.new_zeros(*own.shape, size) for size in (len(shared), own.shape[1]))
    for blocks, densities, *both in scores(saturated, values, codes.blocks(most), in_offsets):
        (by_shared, by_own), places = (each.to(like) for each in both), blocks.environments
        add_gram(among_shared, by_shared.flatten(0, 1))
        between.index_add_(0, places, by_own.mT @ by_shared)
        among_own.index_add_(0, places, by_own.mT @ by_own)
        value += densities.double().sum()
        in_shared += by_shared.sum((0, 1))
        in_own.index_add_(0, places, by_own.sum(1).double())
    if codes.sizes.max() > most:
        value, in_shared, in_own = _of_all_rows(saturated, values, in_offsets)
    among_shared, among_own = mirrored(among_shared).double(), among_own.double()
    for information in among_shared, among_own:
        information.diagonal(dim1=-2, dim2=-1).mul_(1 + ROUNDING * rough)
    among_shared.diagonal().add_(missed_curvature(saturated, in_shared))
    return Expansion(value, in_shared, in_own, among_shared, between.double(), among_own)


def missed_curvature(saturated: Saturated, gradient: Tensor) -> Tensor:
    """A site such as the tails acts through an exponential, whose curvature the outer products miss near 0."""
    space, missed = saturated.space, 3 * gradient.abs()
    for name in space.shared.keys() & {*LAYERS, *space.mixtures}:
        missed[space.shared[name]] = 0
    return missed


def scores(
    saturated: Saturated, values: Sites, rows: Blocks, in_offsets: bool
) -> Iterator[tuple[Blocks, Tensor, Tensor, Tensor]]:
    """For each part of the rows: their log-densities, and their scores in the shared parameters and in their own.

    All are multiplied by the root of the row's weight.
    """
    space, (shared, own) = saturated.space, (each.float() for each in saturated.space.flat(values))
    given = {name: value for name, value in single(values).items() if name not in space.shapes}

    def of_a_row(shared: Tensor, own: Tensor, x: Tensor, root: Tensor, environment: Tensor) -> Tensor:
        sites = space.of_environments(given, environment[None]) | space.values(shared, own[None])
        return root * log_density(row_sites(saturated.model, sites, x[None, None])).sum()

    # Within a block all rows have the same parameters, so whatever follows from those alone is computed once.
    each = grad_and_value(of_a_row, (0, 1, 2) if in_offsets else (0, 1))
    each = vmap(vmap(each, (None, None, 0, 0, None)), (None, 0, 0, 0, 0))
    for blocks in rows.split(VALUES_AT_ONCE // (len(shared) + own.shape[1])):
        x, roots = saturated.rows(values)[blocks.places], blocks.weights.sqrt().float()
        (by_shared, by_own, *by_row), densities = each(
            shared, own[blocks.environments], x, roots, blocks.environments
        )
        by_shared, by_own = by_shared.nan_to_num_(0, 0, 0), by_own.nan_to_num(0, 0, 0)
        if in_offsets:
            by_own[..., space.own["offsets"]] = _in_offsets(saturated, values, blocks, by_row[0])
        yield blocks, densities, by_shared, by_own


@torch.enable_grad()
def _of_all_rows(saturated: Saturated, values: Sites, in_offsets: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The log-likelihood and its gradient."""
    space, (shared, own) = saturated.space, saturated.space.flat(values)
    value, in_shared, in_own = own.new_zeros(()), torch.zeros_like(shared), torch.zeros_like(own)
    for blocks in saturated.blocks:
        places, x = blocks.environments, saturated.rows(values)[blocks.places]
        inputs = [each.float().requires_grad_() for each in (shared, own[places], x)[: 2 + in_offsets]]
        sites = space.of_environments(single(values), places) | space.values(*inputs[:2])
        total = (log_density(row_sites(saturated.model, sites, x)).double() * blocks.weights).sum()
        by_shared, by_own, *by_row = (each.nan_to_num(0, 0, 0) for each in torch.autograd.grad(total, inputs))
        if in_offsets:
            by_own[:, space.own["offsets"]] = _in_offsets(saturated, values, blocks, by_row[0]).sum(1)
        value, in_shared = value + total.detach(), in_shared + by_shared
        in_own.index_add_(0, places, by_own.double())
    return value, in_shared, in_own


@torch.enable_grad()
def _in_offsets(saturated: Saturated, values: Sites, blocks: Blocks, by_row: Tensor) -> Tensor:
    """The offsets act before the flow, so their scores follow from those in its output by the chain rule."""
    codes, movable = (
        saturated.codes.values[blocks.places].float(),
        saturated.movable[blocks.environments, None, None],
    )
    offsets = values["offsets"][blocks.environments].float().expand_as(codes).clone().requires_grad_()
    rows = saturated.mixing.rows(codes, offsets * movable, None)
    return torch.autograd.grad(rows, offsets, by_row[..., : rows.shape[-1]])[0].nan_to_num(0, 0, 0)
