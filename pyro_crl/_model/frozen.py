"""The mixing while its flow is held fixed, and the error of codes that are estimates."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import ComposeTransform, Transform
from torch.nn.functional import pad

from .flow import Flow
from .mixing import Mixing
from .observation import CodeError, Environment
from .residual import FOLD_PENALTY
from .scm import SCM
from .sites import PriorHook, Sites, sample
from .transforms import Colouring

ERROR_SCALE = 0.3  # of the prior on each axis of the codes' error, as a share of what the instruments make it


class FrozenMixing(Mixing):
    """A mixing whose rows come with the flow's output, so that the flow need not run again. See :meth:`rows`.

    If the codes are estimates, ``error_root`` is an (n, n) root of the mean covariance of their errors after the flow.
    It is then the centre of a site ``code_error``. The rows are ``uneven`` if each has a covariance of its own.
    """

    error_root: Tensor | None

    def __init__(
        self,
        flow: Flow,
        first: Tensor,
        frequencies: Tensor,
        scales: Tensor,
        movable: Tensor,
        error_root: Tensor | None,
        uneven: bool,
    ) -> None:
        super().__init__(flow, first, frequencies, scales, movable)
        self.n_columns = 2 * flow.n + 1 + uneven * flow.n**2
        self.register_buffer("error_root", error_root, persistent=False)

    def rows(self, codes: Tensor, offsets: Tensor, errors: Tensor | None) -> Tensor:
        """The rows that this mixing takes: each one's code, the flow's output and log-determinant, and the difference
        between the covariance of its error and the mean one."""
        y, log_det = self.flowed(codes - offsets)
        parts = [codes, y.view_as(codes), log_det.view(*codes.shape[:-1], 1)]
        return torch.cat(parts if errors is None else [*parts, errors.flatten(-2)], -1)

    def shared_sites(self, prior: PriorHook) -> Sites:
        sites, root = super().shared_sites(prior), self.error_root
        if root is not None:
            sites["code_error"] = sample(
                prior, "code_error", dist.Normal(root, ERROR_SCALE * root.norm(dim=0)), 2
            )
        return sites

    def code_error(self, x: Tensor | None) -> CodeError | None:
        if self.error_root is None or x is None:
            return None
        n, own = self.flow.n, x[..., 2 * self.flow.n + 1 :]
        differences = own.unflatten(-1, (n, n)) if own.shape[-1] else None
        return _Whitened(self.sites["unmixing"][:, :n], self.sites["code_error"], differences)

    def unmix(self, x: Tensor, graph: Tensor, environment: Environment = None) -> tuple[Tensor, Tensor]:
        n = self.flow.n
        layer = self.layer(x[..., n : 2 * n])
        if not len(self.frequencies):
            return layer.latents, x[..., 2 * n] + layer.log_det()
        folded = layer.folds()
        pyro.factor("folds", -FOLD_PENALTY * folded.to(x))  # so that no such row is excused as an outlier
        return layer.latents, x[..., 2 * n] + torch.where(folded, -FOLD_PENALTY, layer.log_det())

    def _penalty(self) -> Tensor:
        return self.table.new_zeros(1)


@dataclass(frozen=True)
class _Whitened:
    """A code's error adds its covariance to that of the noise terms, which are whitened again for that.

    The mean covariance is taken away before the noise terms drift, and a row's difference from it after. A count's
    error depends on its value, so no parameter but those of the latents' own law may act on the difference.
    """

    linear: Tensor
    root: Tensor
    differences: Tensor | None

    def __call__(self, transforms: list[Transform], scm: SCM) -> list[Transform]:
        slopes, eye = scm.slopes() @ self.linear, torch.eye(len(self.root)).to(self.root)
        mean = Colouring.to_covariance(eye + (root := slopes @ self.root) @ root.mT)
        if self.differences is None:
            return [*transforms, mean]
        # The slopes of all that follows, from what it does to the origin and to each latent's direction.
        moved = ComposeTransform([*transforms, mean]).inv(pad(slopes.squeeze(-3).mT, (0, 0, 0, 1)))
        slopes = (moved[..., :-1, :] - moved[..., -1:, :]).mT[..., None, :, :]
        return [Colouring.to_covariance(eye + slopes @ self.differences @ slopes.mT), *transforms, mean]
