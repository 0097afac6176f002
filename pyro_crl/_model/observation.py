"""How latents become measurements, and back."""

from collections.abc import Callable, Sequence
from typing import Self

import pyro
import torch
from pyro.distributions import Delta, TorchDistribution, constraints
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor, nn
from torch.distributions import Transform

from .flow import Flow
from .maps import AffineMap
from .reduction import Reduction
from .scm import SCM
from .sites import PriorHook, Sites

Environment = Tensor | int | None  # indices that broadcast against the rows, or None if it is not known
# Adds the error with which an SCM's latents are measured to the transforms of its noise terms.
CodeError = Callable[[list[Transform], SCM], list[Transform]]


class Observation(nn.Module):
    """Maps between rows and latents, under each of the model's graphs. This base class is the identity.

    Rows are (..., environments, rows, columns). ``graph`` holds indices, as the model's site of that name
    does: it is one number, or has the shape (..., 1, 1).
    """

    covariate_effects: Tensor | None  # (c, d)

    def __init__(self, n_columns: int) -> None:
        super().__init__()
        self.n_columns = n_columns
        self.register_buffer("covariate_effects", None)

    def prepared(self, x: Tensor, known: Tensor | None) -> Tensor:
        """The rows that the other methods take, from measurements and their (..., c + 1) covariates and log sizes."""
        if known is None or self.covariate_effects is None:
            return x
        return x - known[..., :-1] @ self.covariate_effects

    def shared_sites(self, prior: PriorHook) -> Sites:
        """Declare the parameters that all rows share."""
        return {}

    def environment_sites(self, prior: PriorHook, sites: Sites) -> Sites:
        """Declare each environment's own parameters."""
        return {}

    def given(self, sites: Sites) -> Self:
        """This observation with those values of its sites, in place of any fitted ones."""
        return self

    def code_error(self, x: Tensor | None) -> CodeError | None:
        """None if the rows give their latents exactly, or if their noise has sites of its own."""
        return None

    def contaminated(self, latents: TorchDistribution, x: Tensor, log_det: Tensor) -> TorchDistribution:
        """The law of the latents of rows that may be outliers, from that of ordinary ones."""
        return latents

    def unmix(self, x: Tensor, graph: Tensor, environment: Environment = None) -> tuple[Tensor, Tensor]:
        """The rows' latents, and what to add to the latents' log-density to get that of the rows."""
        return x, x.new_zeros(())

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        """The rows that these latents give, before any noise."""
        return z

    def observe(self, latents: TorchDistribution, graph: Tensor, x: Tensor | None) -> Tensor:
        """The model's sites for each row. Given rows fix their latents, so both sites are then observed."""
        environments = torch.arange(latents.batch_shape[-2], device=graph.device)[:, None]
        if x is None:
            return pyro.sample("x", Mixed(pyro.sample("latents", latents), self, graph, environments))
        z, log_det = self.unmix(x, graph, environments)
        z = pyro.sample("latents", self.contaminated(latents, x, log_det), obs=z)
        return pyro.sample("x", Mixed(z, self, graph, environments, log_det), obs=x)

    def guess(self, x: Tensor, graph: Tensor) -> None:
        """The guide's sites for each row, if the rows leave their latents in doubt."""

    def estimate(self, x: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        """The latents of rows. The environment only takes its offsets away."""
        return self.unmix(x, graph, environment)[0]

    def measure(
        self,
        z: Tensor,
        graph: Tensor,
        environment: int | None,
        perturbed: Tensor | None = None,
        like: Tensor | None = None,
    ) -> Tensor:
        """Draw the rows of these latents, as the instruments of one environment read them, or else the usual ones.

        Direct effects act on the ``perturbed`` rows. The covariates and the sizes are those of the rows ``like``.
        """
        return self.mix(z, graph, environment)

    def candidates(self, x: Tensor, graph: Tensor) -> tuple[Tensor, Tensor]:
        """For (rows, d) values: (S, rows, n) latents, and log-weights that make them stand for the likelihood."""
        return self.estimate(x[None], graph), x.new_zeros(1, len(x))

    def log_density(self, latents: TorchDistribution, graph: Tensor, x: Tensor, environment: int) -> Tensor:
        """Of one environment's (rows, d) values under K graphs: (K, rows)."""
        z, log_det = self.unmix(x[None], graph, environment)
        return (latents.log_prob(z) + log_det)[:, 0]


class FlowMixing(Observation):
    """A mixing for each graph: graph k has the copy ``flow_of[k]`` of a flow, and then the affine head k."""

    flow_of: Tensor

    def __init__(self, flow: Flow, flow_of: Tensor, heads: Tensor | None = None) -> None:
        super().__init__(flow.n)
        self.flow = flow
        self.register_buffer("flow_of", flow_of.clone())
        identities = torch.eye(flow.n, flow.n + 1).repeat(len(flow_of), 1, 1)
        self.heads = nn.Parameter(identities if heads is None else heads.clone())

    def unmix(self, x: Tensor, graph: Tensor, environment: Environment = None) -> tuple[Tensor, Tensor]:
        shape, values, copy = by_copy(x, graph)
        y, flow_log_det = self.flow(values, self.flow_of[copy])
        z, head_log_det = AffineMap.of(self.heads.index_select(0, copy))(y)
        return z.mT.reshape(shape), (flow_log_det + head_log_det).reshape(shape[:-1])

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        shape, values, copy = by_copy(z, graph)
        y = AffineMap.of(self.heads[copy]).inverse(values)
        return self.flow.inverse(y, self.flow_of[copy]).mT.reshape(shape)


def by_copy(x: Tensor, graph: Tensor) -> tuple[torch.Size, Tensor, Tensor]:
    """Broadcast rows against graphs: the shape that results, the values as layers take them, their graphs."""
    shape = torch.broadcast_shapes(x.shape, (*graph.shape, 1), (1, 1, 1))
    copy = graph.expand(*shape[:-3], 1, 1).reshape(-1)
    return shape, x.expand(shape).reshape(len(copy), shape[-3] * shape[-2], shape[-1]).mT, copy


class Transformed(Observation):
    """A mixing that is a Pyro or torch transform from the latents to the rows, which all graphs share."""

    def __init__(self, transform: Transform, n: int) -> None:
        super().__init__(n)
        self.transform = transform

    def unmix(self, x: Tensor, graph: Tensor, environment: Environment = None) -> tuple[Tensor, Tensor]:
        # Pyro's transforms cache their last result by its input, which would outlive a step of training.
        z = self.transform.inv(x := x.clone())
        log_det = self.transform.log_abs_det_jacobian(z, x)
        return z, -(log_det if self.transform.domain.event_dim else log_det.expand_as(z).sum(-1))

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        return self.transform(z)


class Behind(Observation):
    """An observation whose rows are read from the codes of a ``mixing``, and which has that one's sites."""

    reduction: nn.Module

    def __init__(self, reduction: nn.Module, mixing: Observation) -> None:
        super().__init__(len(reduction.get_buffer("mean")))
        self.reduction, self.mixing = reduction, mixing

    def shared_sites(self, prior: PriorHook) -> Sites:
        return self.mixing.shared_sites(prior)

    def environment_sites(self, prior: PriorHook, sites: Sites) -> Sites:
        return self.mixing.environment_sites(prior, sites)

    def given(self, sites: Sites) -> Self:
        return type(self)(self.reduction, self.mixing.given(sites))

    def _sample_code(self, latents: TorchDistribution, graph: Tensor) -> Tensor:
        """The model's sites of rows that leave their codes in doubt."""
        environments = torch.arange(latents.batch_shape[-2], device=graph.device)[:, None]
        return pyro.sample("code", Mixed(pyro.sample("latents", latents), self.mixing, graph, environments))

    def _guess_code(self, law: TorchDistributionMixin, graph: Tensor) -> Tensor:
        """The guide's counterpart of those sites, which draws the codes and unmixes them."""
        code = pyro.sample("code", law)
        z = self.mixing.unmix(code, graph, torch.arange(code.shape[-3], device=code.device)[:, None])[0]
        pyro.sample("latents", Delta(z, event_dim=1))
        return code


class Reduced(Behind):
    """A mixing behind a reduction, which all graphs share.

    The log-density is that of the rows if the reduction is square. If not, it is that of their codes plus a
    constant: enough to compare graphs, and no density of the rows.
    """

    reduction: Reduction

    def contaminated(self, latents: TorchDistribution, x: Tensor, log_det: Tensor) -> TorchDistribution:
        codes, volume = self.reduction.encode(self.reduction.standardise(x)), self.reduction.scale.log().sum()
        return self.mixing.contaminated(latents, codes, log_det + volume)

    def unmix(self, x: Tensor, graph: Tensor, environment: Environment = None) -> tuple[Tensor, Tensor]:
        z, log_det = self.mixing.unmix(
            self.reduction.encode(self.reduction.standardise(x)), graph, environment
        )
        return z, log_det - self.reduction.scale.log().sum()

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        return self.reduction.mean + self.reduction.scale * self.reduction.decode(
            self.mixing.mix(z, graph, environment)
        )


class Mixed(TorchDistribution):
    """Rows given their latents, which fix them. Their log-density is the change of volume in the mixing."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(
        self,
        z: Tensor,
        observation: Observation,
        graph: Tensor,
        environments: Tensor,
        log_det: Tensor | None = None,
    ) -> None:
        """``log_det`` is that of the observed rows, if it is known already."""
        self.z, self.observation, self.places, self.log_det = z, observation, (graph, environments), log_det
        super().__init__(z.shape[:-1], torch.Size([observation.n_columns]), validate_args=False)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.observation.mix(self.z, *self.places).expand(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        log_det = self.observation.unmix(value, *self.places)[1] if self.log_det is None else self.log_det
        # The empty sum shows Pyro that this site follows the latents.
        return log_det + self.z[..., :0].sum(-1)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Mixed":  # type: ignore[override]
        return Mixed(self.z.expand(*batch_shape, -1), self.observation, *self.places, self.log_det)
