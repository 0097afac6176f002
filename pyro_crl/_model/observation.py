"""How latents become measurements, and back."""

from collections.abc import Sequence

import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor, nn

from .flow import Flow
from .maps import AffineMap
from .reduction import Reduction

Environment = Tensor | int | None  # indices that broadcast against the rows, or None if it is not known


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

    def prior(self, graph: Tensor) -> None:
        """The model's sites for the parameters that all rows share."""

    def contaminated(self, log_density: Tensor, x: Tensor, graph: Tensor) -> Tensor:
        """The log-density of rows that may be outliers, from that of ordinary ones."""
        return log_density

    def unmix(self, x: Tensor, graph: Tensor, environment: Environment = None) -> tuple[Tensor, Tensor]:
        """The rows' latents, and what to add to the latents' log-density to get that of the rows."""
        return x, x.new_zeros(())

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        """The rows that these latents give, before any noise."""
        return z

    def observe(self, latents: TorchDistribution, graph: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor]:
        """The model's sites for each row. Returns the rows and their latents."""
        mixed = Mixed(latents, self, graph)
        x = pyro.sample("x", mixed, obs=x)
        return x, mixed.unmix(x)[0]

    def guess(self, x: Tensor) -> None:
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


class Reduced(Observation):
    """A mixing behind a reduction, which all graphs share.

    The log-density is that of the rows if the reduction is square. If not, it is that of their codes plus a
    constant: enough to compare graphs, and no density of the rows.
    """

    def __init__(self, reduction: Reduction, mixing: Observation) -> None:
        super().__init__(len(reduction.mean))
        self.reduction = reduction
        self.mixing = mixing

    def prior(self, graph: Tensor) -> None:
        self.mixing.prior(graph)

    def contaminated(self, log_density: Tensor, x: Tensor, graph: Tensor) -> Tensor:
        codes, volume = self.reduction.encode(self.reduction.standardise(x)), self.reduction.scale.log().sum()
        return self.mixing.contaminated(log_density + volume, codes, graph) - volume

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
    """The distribution of rows whose latents follow ``latents``. Its draws are never outliers."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(self, latents: TorchDistribution, observation: Observation, graph: Tensor) -> None:
        self.latents, self.observation, self.graph = latents, observation, graph
        self.environments = torch.arange(latents.batch_shape[-2], device=graph.device)[:, None]
        self._last: tuple[Tensor, Tensor, Tensor] | None = None
        super().__init__(latents.batch_shape, torch.Size([observation.n_columns]), validate_args=False)

    def unmix(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """As the observation's, but the flow runs once for the latents and the density of the same rows."""
        if self._last is None or self._last[0] is not x:
            self._last = (x, *self.observation.unmix(x, self.graph, self.environments))
        return self._last[1:]

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.observation.mix(
            self.latents.sample(torch.Size(sample_shape)), self.graph, self.environments
        )

    def log_prob(self, value: Tensor) -> Tensor:
        z, log_det = self.unmix(value)
        return self.observation.contaminated(self.latents.log_prob(z) + log_det, value, self.graph)
