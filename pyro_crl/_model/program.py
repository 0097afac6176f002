"""The Pyro program and its guide."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from pyro.poutine.runtime import effectful
from torch import Tensor, nn

from .drift import Drift, Drifted
from .escapes import Escapes, Escaping, log_odds_of
from .families import family
from .flow import Flow
from .graphs import MAX_LISTED, all_dags, is_cyclic
from .interventions import Interventions
from .mechanisms import Family, Kind, MechanismGuide
from .observation import FlowMixing, Observation
from .priors import GraphPrior, target_log_prior

MAX_FLOWS = 1000  # a budget, which the 543 DAGs of four latents fit


class Model(nn.Module):
    """A latent causal model, seen through a mixing in several environments, as a Pyro program.

    Args:
        n_latents: the number of latents, n.
        graphs: (K, n, n) booleans, the DAGs to consider; ``[k, i, j]`` means i → j. The default is all
            of them. The prior, a uniform order and then each forward edge with probability
            min(½, 2/(n − 1)), is renormalised over them.
        targets: (E, n) booleans, the latents that each environment intervenes on; or (E, T, n), for T
            candidates an environment, where a set of k latents has the weight 1 / C(n, k). By default
            environment 0 is observational and environment i + 1 intervenes on latent i.
        mechanisms: ``"linear"``, ``"location_scale"``, ``"flow"``, or a subclass of :class:`Mechanism`.
        mixing: ``"flow"`` gives each graph a normalizing flow of its own, which expects n columns of about
            unit scale; beyond four latents, pass ``graphs``. With ``"identity"`` the latents are observed.

    Sites, with the plates ``environments`` (dim −2) and ``rows`` (dim −1):

    ========================  ==================  ===========  ==========================================
    name                      plates              event        meaning
    ========================  ==================  ===========  ==========================================
    ``graph``                                                  an index into ``model.graphs``
    ``target``                environments                     an index into ``model.targets[e]``
    ``precision``                                 (n,)         1 / variance of each latent's noise
    ``coefficients``                              (n, n + 1)   row j: j's weights, then its intercept
    ``intervened_precision``  environments        (n,)         1 / variance of a target
    ``intervened_mean``       environments        (n,)         mean of a target
    ``x``                     environments, rows  (d,)         the measurements
    ``latents``               environments, rows  (n,)         deterministic: ``x`` unmixed
    ========================  ==================  ===========  ==========================================

    ``"location_scale"`` and ``"flow"`` add a site ``curves``, with the coefficients of each term by which a mechanism
    may depart from a linear one. A class of your own has ``direct``, ``intervened``, ``units`` and its weights instead.

    A model that was fitted with noise draws a ``code`` of shape (n,) for each row, which ``x`` measures. That of
    a screen also draws whether the row is ``perturbed``, and its ``background``.

    ``latents`` only reports: to intervene on a latent, use ``targets`` and condition the intervened sites.
    ``pyro.infer.SVI`` trains the flows, but they never enter Pyro's parameter store, so two models share
    nothing.

    Example:
        >>> model = Model(2)
        >>> trace = pyro.poutine.trace(model).get_trace(rows=100)
        >>> trace.nodes["x"]["value"].shape
        torch.Size([3, 100, 2])
    """

    graphs: Tensor
    targets: Tensor
    _log_prior: Tensor
    _target_log_prior: Tensor

    def __init__(
        self,
        n_latents: int,
        *,
        graphs: ArrayLike | None = None,
        targets: ArrayLike | None = None,
        mechanisms: Kind = "linear",
        mixing: Literal["flow", "identity"] | Observation = "flow",
    ) -> None:
        super().__init__()
        dags = _checked_graphs(graphs, n_latents)
        self.register_buffer("graphs", torch.tensor(dags))
        masks = _checked_targets(targets, n_latents)
        self.register_buffer("targets", torch.tensor(masks))
        dtype, repeats = torch.get_default_dtype(), (masks[:, None] == masks[:, :, None]).all(-1).sum(-1)
        self.register_buffer(
            "_log_prior", torch.tensor(GraphPrior.of(n_latents).of_graphs(dags), dtype=dtype)
        )
        self.register_buffer(
            "_target_log_prior", torch.tensor(target_log_prior(masks) - np.log(repeats), dtype=dtype)
        )
        self._mechanisms: Family = family(mechanisms, n_latents)
        if mixing == "flow":
            if len(dags) > MAX_FLOWS:
                raise ValueError(
                    f"{len(dags):,} graphs would each get a flow. Pass at most {MAX_FLOWS:,} as graphs=, or "
                    "mixing='identity'."
                )
            mixing = FlowMixing(Flow(len(dags), n_latents), torch.arange(len(dags)))
        elif mixing == "identity":
            mixing = Observation(n_latents)
        elif not isinstance(mixing, Observation):
            raise ValueError(f"mixing={mixing!r} is unknown. Pass 'flow' or 'identity'.")
        self._observation: Observation = mixing
        self._drift: Drift | None = None
        self._escapes: Escapes | None = None
        self._interventions = Interventions()

    def forward(self, x: Tensor | None = None, sizes: Tensor | None = None, *, rows: int = 1) -> Tensor:
        """Score rows, or simulate them.

        Args:
            x: (E, rows, d), equally many rows from each environment; or None to simulate.
            sizes: (E,), how many rows each environment has in all, when ``x`` is a random minibatch.
                ``graph`` and ``target`` must then be enumerated in the guide, not in the model.
            rows: how many rows to simulate in each environment.
        """
        _announce("model", self)
        x, sizes = self._checked(x, sizes)
        return self._generate(x, sizes, rows if x is None else x.shape[1])

    def _generate(self, x: Tensor | None, sizes: Tensor | None, rows: int) -> Tensor:
        """The generative story, as in §3 of von Kügelgen et al. (2023)."""
        # A causal graph over the latents, and each one's usual mechanism given its parents.
        index = _sample_graph(self._log_prior)
        graph = self._acting(index)
        parameters = self._mechanisms.base()
        # One mixing, for all environments.
        self._observation.prior(index)
        # Beyond the paper: a small drift of each environment, and a share of its rows that escape the intervention.
        drift = None if self._drift is None else self._drift(index)
        escapes = None if self._escapes is None else self._escapes(index)
        with self._environments():
            # Each environment replaces the mechanisms of its targets, and keeps the others.
            targeted = self._sample_targets(self._target_log_prior)
            parameters |= self._mechanisms.intervened()
            latents = self._latents(parameters, graph, targeted, drift, escapes)
            with _rows(rows, sizes, graph.device):
                # Each row draws its latents from those mechanisms, and is seen only through the mixing.
                x, z = self._observation.observe(latents.expand((*latents.batch_shape[:-1], rows)), index, x)
                _report_latents(z)
        return x

    def _acting(self, index: Tensor | int) -> Tensor:
        """The edges that the mechanisms read under some of the graphs."""
        return self._interventions.acting(self.graphs[index])

    def _latents(
        self,
        parameters: dict[str, Tensor],
        graph: Tensor,
        targeted: Tensor,
        drift: tuple[Tensor, Tensor] | None,
        escapes: Tensor | None,
    ) -> dist.TorchDistribution:
        def law(targeted: Tensor) -> dist.TorchDistribution:
            scm = self._mechanisms.latents(parameters, graph, targeted)
            return scm if drift is None else Drifted(scm, *drift)

        return law(targeted) if escapes is None else Escaping(law(targeted), law(targeted & False), escapes)

    def _undrifted(
        self, parameters: dict[str, Tensor], graph: Tensor, targeted: Tensor, environment: int
    ) -> dist.TorchDistribution:
        """The law of one environment's latents, with any fitted tails and escapes, and without its drift."""
        drift = None if self._drift is None else (0 * self._drift.standard[0, :1], self._drift.tails[0, 0])
        escapes = None if self._escapes is None else log_odds_of(self._escapes.standard[0, environment, 0])
        return self._latents(parameters, graph, targeted, drift, escapes)

    def _collapsed(self, log_evidence: Tensor) -> None:
        """The same program, with all sites but ``graph`` integrated out of the rows' density: (K,) values."""
        pyro.factor("x", log_evidence[_sample_graph(self._log_prior)])

    def _checked(self, x: Tensor | None, sizes: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        like = self._log_prior
        if sizes is not None:
            sizes = torch.as_tensor(sizes, dtype=like.dtype, device=like.device)
        if x is not None:
            x = torch.as_tensor(x, dtype=like.dtype, device=like.device)
            expected = (len(self.targets), self._observation.n_columns)
            if x.dim() != 3 or (x.shape[0], x.shape[2]) != expected:
                raise ValueError(f"x has shape {tuple(x.shape)}. Pass ({expected[0]}, rows, {expected[1]}).")
            x = self._observation.prepared(x, None)
        return x, sizes

    def _environments(self) -> pyro.plate:
        return pyro.plate("environments", len(self.targets), dim=-2, device=str(self.targets.device))

    def _sample_targets(self, logits: Tensor) -> Tensor:
        """Draw one of each environment's candidates, and return it as a mask over the latents."""
        target = pyro.sample(
            "target", dist.Categorical(logits=logits[:, None]), infer={"enumerate": "parallel"}
        )
        return self.targets[torch.arange(len(logits), device=target.device)[:, None], target]


@contextmanager
def _rows(rows: int, sizes: Tensor | None, device: torch.device) -> Iterator[None]:
    """The rows' plate, in which a minibatch stands for all of its environment."""
    with (
        pyro.plate("rows", rows, dim=-1, device=str(device)),
        pyro.poutine.scale(scale=1.0 if sizes is None else sizes[:, None] / rows),
    ):
        yield


def _report_latents(z: Tensor) -> None:
    """``pyro.deterministic`` would add a float32 zero to the ELBO, which fails in a float64 model."""
    pyro.sample("latents", dist.Delta(z, event_dim=1).mask(True), obs=z, infer={"_deterministic": True})


def _sample_graph(logits: Tensor) -> Tensor:
    return pyro.sample("graph", dist.Categorical(logits=logits), infer={"enumerate": "parallel"})


class Guide(nn.Module):
    """q(graph) q(targets) q(mechanisms | graph, targets), with the same arguments as its model.

    The graphs' weights are a buffer, not a parameter: trained by gradient, an early leader would starve the
    flows of the other graphs. They start uniform, as do those of the candidate targets.
    """

    graph_logits: Tensor
    target_logits: Tensor

    def __init__(self, model: Model, mechanisms: MechanismGuide) -> None:
        super().__init__()
        self._model = (model,)  # in a tuple, so that its parameters do not become the guide's
        self._mechanisms = mechanisms
        self.register_buffer("graph_logits", torch.zeros_like(model._log_prior))
        self.register_buffer("target_logits", torch.zeros_like(model._target_log_prior))

    def forward(self, x: Tensor | None = None, sizes: Tensor | None = None, *, rows: int = 1) -> None:
        _announce("guide", self)
        (model,) = self._model
        index = _sample_graph(self.graph_logits)
        self._mechanisms.base(index, model._acting(index))
        with model._environments():
            self._mechanisms.intervened(index, model._sample_targets(self.target_logits))
            x, sizes = model._checked(x, sizes)
            if x is not None:
                with _rows(x.shape[1], sizes, x.device):
                    model._observation.guess(x)


def graph_marginals(model: Model, log_evidence: Tensor) -> Tensor:
    """The posterior log-probabilities of the enumerated ``graph`` site, given each graph's log-evidence."""
    if len(log_evidence) == 1:  # Pyro can't take the marginal of a site with one value
        return torch.zeros_like(log_evidence)
    elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=0)
    marginals = elbo.compute_marginals(model._collapsed, lambda _: None, log_evidence - log_evidence.max())
    return marginals["graph"].logits.detach()


def log_density(model: Model, guide: Guide, x: Tensor, environment: int, graphs: Tensor) -> Tensor:
    """The (K, rows) log-density of one environment's rows under K graph indices.

    It takes the guide's centre, and the environment's first candidate.
    """
    index = graphs[:, None, None]
    centre = guide._mechanisms.centre(index, graphs.new_full((1, 1), environment))
    latents = model._undrifted(
        centre, model._acting(index), model.targets[environment, None, :1], environment
    )
    return model._observation.log_density(latents, index, x, environment)


@effectful(type="param")
def _param(_: str, parameter: nn.Parameter, constraint: dist.constraints.Constraint) -> Tensor:
    value = parameter.view_as(parameter)
    value.unconstrained = lambda: parameter  # type: ignore[attr-defined]  # where SVI looks for the leaf
    return value


def _announce(prefix: str, module: nn.Module) -> None:
    """Show a module's parameters to Pyro's handlers, as ``pyro.module`` does, without the global store."""
    for name, parameter in module.named_parameters(prefix):
        if parameter.requires_grad:
            _param(name, parameter, constraint=dist.constraints.real, name=name)


def _checked_graphs(graphs: ArrayLike | None, n: int) -> np.ndarray:
    if graphs is None:
        if not 1 <= n <= MAX_LISTED:
            raise ValueError(f"All DAGs can be listed for 1 to {MAX_LISTED} latents, not {n}. Pass graphs=.")
        return all_dags(n)
    dags = np.asarray(graphs).astype(bool)
    if dags.shape[1:] != (n, n) or not len(dags):
        raise ValueError(f"graphs has shape {dags.shape}. Pass one or more graphs, as (K, {n}, {n}).")
    if len(cyclic := np.flatnonzero(is_cyclic(dags))):
        raise ValueError(f"graphs[{cyclic[0]}] has a cycle. Pass acyclic graphs only.")
    return dags


def _checked_targets(targets: ArrayLike | None, n: int) -> np.ndarray:
    masks = np.asarray(np.eye(n + 1, n, -1) if targets is None else targets).astype(bool)
    if masks.ndim not in (2, 3) or masks.shape[-1] != n or not all(masks.shape[:-1]):
        raise ValueError(f"targets has shape {masks.shape}. Pass (E, {n}) or (E, candidates, {n}).")
    return masks if masks.ndim == 3 else masks[:, None]
