"""The Pyro program."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar, Literal, Self, TypeVar, cast

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from .announcing import announce
from .confounding import correlations, sample_confounding
from .drift import Drift, HeavyTailed
from .escapes import ANY_ESCAPES, ESCAPE_MEAN, ESCAPE_SCALE, Escaping
from .families import family
from .flow import Flow
from .graphs import MAX_FULL, MAX_LISTED, all_dags, is_cyclic
from .interventions import Interventions
from .mechanisms import Family, Kind
from .observation import CodeError, FlowMixing, Observation, Transformed
from .priors import GraphPrior, target_log_prior
from .sites import FittedValues, Sites, sample
from .transforms import Colouring, Solving

Value = TypeVar("Value")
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
            A Pyro or torch transform maps the latents to n columns, and its parameters become the model's.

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
    ``latents``               environments, rows  (n,)         observed as ``x`` unmixed, if that is given
    ``x``                     environments, rows  (d,)         the measurements
    ========================  ==================  ===========  ==========================================

    ``"location_scale"`` and ``"flow"`` add a site ``curves``, with the coefficients of each term by which a mechanism
    may depart from a linear one. A class of your own has ``direct``, ``intervened``, ``units`` and its weights instead.

    A model that was fitted with noise draws a ``code`` of shape (n,) for each row, which ``x`` measures. That of
    a screen also draws whether the row is ``perturbed``, and its ``background``.

    ``pyro.infer.SVI`` trains the flows, but they never enter Pyro's parameter store, so two models share
    nothing.

    A subclass may override :meth:`prior`, :meth:`shared_sites`, :meth:`environment_sites`, :meth:`noise_law` and
    :meth:`noise_transforms`, and set :attr:`edge_prior`. Pass the class to :func:`infer` as ``model=``.

    Example:
        >>> model = Model(2)
        >>> trace = pyro.poutine.trace(model).get_trace(rows=100)
        >>> trace.nodes["x"]["value"].shape
        torch.Size([3, 100, 2])
    """

    edge_prior: ClassVar[float | None] = None
    """The prior probability of each edge that a random order allows. None is min(½, 2/(n − 1))."""

    graphs: Tensor
    targets: Tensor
    _signs: Tensor
    _log_prior: Tensor
    _target_log_prior: Tensor

    def __init__(
        self,
        n_latents: int,
        *,
        graphs: ArrayLike | None = None,
        targets: ArrayLike | None = None,
        mechanisms: Kind = "linear",
        mixing: Literal["flow", "identity"] | Transform | Observation = "flow",
    ) -> None:
        super().__init__()
        dags = _checked_graphs(graphs, n_latents)
        self.register_buffer("graphs", torch.tensor(dags))
        masks = _checked_targets(targets, n_latents)
        self.register_buffer("targets", torch.tensor(masks))
        dtype, codes = torch.get_default_dtype(), masks @ (1 << np.arange(n_latents))
        repeats = (codes[:, None] == codes[..., None]).sum(-1)
        self.register_buffer(
            "_log_prior", torch.tensor(GraphPrior.of(n_latents, self.edge_prior).of_graphs(dags), dtype=dtype)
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
        elif isinstance(mixing, Transform):
            mixing = Transformed(mixing, n_latents)
        elif not isinstance(mixing, Observation):
            raise ValueError(
                f"mixing={mixing!r} is unknown. Pass 'flow', 'identity', or a Pyro or torch transform."
            )
        self._observation: Observation = mixing
        self._interventions = Interventions()
        # What `infer` adds: a drift, rows that escape, the fitted values, and the signs of the latents.
        self._drift: Drift | None = None
        self._escapes = False
        self._fitted = FittedValues()
        self.register_buffer("_signs", torch.ones(n_latents), persistent=False)

    @classmethod
    def _with_departures(
        cls, graphs: Tensor, targets: Tensor, mechanisms: Family, mixing: Observation, escapes: bool
    ) -> Self:
        """The model that ``infer`` fits, on the CPU. Its graphs may have cycles, and then have no prior."""
        n = graphs.shape[-1]
        model = cls(n, graphs=np.zeros((1, n, n)), targets=targets.cpu(), mixing=mixing)
        model.graphs, model._log_prior = graphs.cpu(), torch.zeros(len(graphs))
        model._mechanisms, model._drift, model._escapes = mechanisms, Drift(model.targets[:, 0]), escapes
        return model

    def forward(self, x: Tensor | None = None, sizes: Tensor | None = None, *, rows: int = 1) -> Tensor:
        """Score rows, or simulate them.

        Args:
            x: (E, rows, d), equally many rows from each environment; or None to simulate.
            sizes: (E,), how many rows each environment has in all, when ``x`` is a random minibatch.
                ``graph`` and ``target`` must then be enumerated in the guide, not in the model.
            rows: how many rows to simulate in each environment.
        """
        announce("model", self)
        x, sizes = self._checked(_conditioned("x", x), sizes)
        with self._parameters_drawn() as (sites, targeted):
            # Each row draws its latents from its environment's mechanisms, and is seen only through the mixing.
            observation, rows = self._observation.given(sites), rows if x is None else x.shape[1]
            latents = self._latents(sites, self._acting(sites["graph"]), targeted, observation.code_error(x))
            with rows_plate(rows, sizes, targeted.device):
                return observation.observe(
                    latents.expand((*latents.batch_shape[:-1], rows)), sites["graph"], x
                )

    @contextmanager
    def _parameters_drawn(self) -> Iterator[tuple[Sites, Tensor]]:
        """The story above the rows, as in §3 of von Kügelgen et al. (2023). It ends inside the environments' plate."""
        with self._on_device():
            # A causal graph over the latents, each one's usual mechanism, and one mixing for all environments.
            with _observed(self._fitted.all()):
                sites = {"graph": sample_graph(self._log_prior)} | self.shared_sites()
            # Each environment replaces the mechanisms of its targets, and keeps the others.
            with self._environments() as environments, _observed(self._fitted.of(environments)):
                targeted = self._sample_targets(self._target_prior(), environments)
                sites |= {"environments": environments}
                yield sites | self.environment_sites(sites, targeted), targeted

    def prior(self, name: str, default: Distribution) -> Distribution:
        """The prior of each entry of one of the library's sites. Override it to return another for some names.

        Args:
            name: the site's.
            default: the library's prior. Yours is expanded to its shape.
        """
        return default

    def shared_sites(self) -> dict[str, Tensor]:
        """Sample the parameters that all environments share, and return them by name.

        To add one, return ``super().shared_sites() | {name: pyro.sample(name, ...)}``.
        """
        sites = self._mechanisms.base(self.prior) | self._observation.shared_sites(self.prior)
        if self._drift is not None:
            sites |= self._drift.shared_sites(self.prior)
            sites |= self._mechanisms.drift(self.prior, sites, self._drift_scales(sites))
            if 1 < len(self._signs) <= MAX_FULL:
                sites["confounding"] = sample_confounding(self.prior, self._signs)
            escapes = self.prior("any_escapes", dist.Bernoulli(self._signs.new_full((), ANY_ESCAPES)))
            pyro.sample(
                "any_escapes", dist.Independent(escapes, 0), obs=self._signs.new_full((), self._escapes)
            )
        return sites

    def environment_sites(self, sites: dict[str, Tensor], targeted: Tensor) -> dict[str, Tensor]:
        """Sample each environment's own parameters, inside their plate, and return them by name.

        Args:
            sites: the shared parameters, and ``"environments"``, the places of the environments in the plate.
            targeted: (..., environments, 1, n) booleans.
        """
        own = self._mechanisms.intervened(self.prior) | self._observation.environment_sites(self.prior, sites)
        if self._drift is not None:
            own |= self._drift.environment_sites(self.prior, sites)
        if self._escapes:
            default = dist.Normal(
                self._signs.new_full((), ESCAPE_MEAN), self._signs.new_full((), ESCAPE_SCALE)
            )
            own["escapes"] = sample(self.prior, "escapes", default)
        return own

    def noise_law(self, sites: dict[str, Tensor]) -> Distribution:
        """The law of each of the n independent terms that the noise is made from, given all sites.

        The mechanisms have their own intercepts and scales, and their priors take these terms to be about standard.
        """
        return dist.Normal(0 * self._signs, 1.0) if self._drift is None else HeavyTailed(sites["tails"])

    def noise_transforms(self, sites: dict[str, Tensor], targeted: Tensor) -> list[Transform]:
        """The maps that take those terms, in turn, to the (..., environments, rows, n) noise terms of the mechanisms.

        Args:
            sites: all parameters. Those of an environment's own have the shape ``(..., environments, 1, *event)``.
            targeted: as in :meth:`environment_sites`. For a row that escapes its intervention it is all false.
        """
        transforms: list[Transform] = [] if self._drift is None else [self._drift.transform(sites)]
        if "confounding" in sites:
            transforms.append(Colouring.to_covariance(correlations(sites["confounding"], targeted)))
        return transforms

    def _latents(
        self, sites: Sites, graph: Tensor, targeted: Tensor, error: CodeError | None = None
    ) -> dist.TorchDistribution:
        """The law of a row's latents."""

        def law(targeted: Tensor) -> dist.TorchDistribution:
            scm, transforms = (
                self._mechanisms.latents(sites, graph, targeted),
                self.noise_transforms(sites, targeted),
            )
            transforms = transforms if error is None else error(transforms, scm)
            return dist.TransformedDistribution(
                self._independent(sites), [*transforms, Solving(scm, self._signs)]
            )

        return (
            Escaping(law(targeted), law(targeted & False), sites["escapes"])
            if self._escapes
            else law(targeted)
        )

    def _independent(self, sites: Sites) -> dist.TorchDistribution:
        """Pyro's wrapper expands a law without repeating its parameters for each row, and takes any law."""
        law = self.noise_law(sites)
        return ExpandedDistribution(law, torch.broadcast_shapes(law.batch_shape, self._signs.shape)).to_event(
            1
        )

    def _undrifted(self, mechanisms: Sites, environment: int) -> Sites:
        """All sites of a fitted model in one environment, without its drift, given those of the mechanisms."""
        zero, own = (
            self.targets.new_zeros((), dtype=torch.long),
            {"environments": torch.tensor([environment])},
        )
        given = mechanisms | own | {"graph": zero, "target": zero.view(1, 1)}
        with pyro.poutine.block(), _observed(given), self._parameters_drawn() as (sites, _):
            return sites if self._drift is None else sites | {"drift": 0 * sites["drift"]}

    def _drift_scales(self, sites: Sites) -> Tensor:
        """(n,): the scale of each latent's drift."""
        return 0 * self._signs if self._drift is None else self._drift.scales(sites)

    def _acting(self, index: Tensor | int) -> Tensor:
        """The edges that the mechanisms read under some of the graphs."""
        places = torch.as_tensor(index)[None]  # an index without dimensions would be read back from a GPU
        return self._interventions.acting(self.graphs[places][0])

    def _on_device(self) -> AbstractContextManager[object]:
        """A subclass need not say where its tensors go. The context slows every torch call, so the CPU has none."""
        return nullcontext() if self.targets.device.type == "cpu" else self.targets.device

    def _checked(self, x: Tensor | None, sizes: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        like = self._log_prior
        if sizes is not None:
            sizes = torch.as_tensor(sizes, dtype=like.dtype, device=like.device)
        if x is not None:
            x = torch.as_tensor(x, dtype=like.dtype, device=like.device)
            expected = (len(_conditioned("environments", self.targets)), self._observation.n_columns)
            if x.dim() != 3 or (x.shape[0], x.shape[2]) != expected:
                raise ValueError(f"x has shape {tuple(x.shape)}. Pass ({expected[0]}, rows, {expected[1]}).")
            x = self._observation.prepared(x, None)
        return x, sizes

    def _environments(self) -> AbstractContextManager[Tensor]:
        plate = pyro.plate("environments", len(self.targets), dim=-2, device=str(self.targets.device))
        return cast(AbstractContextManager[Tensor], plate)

    def _target_prior(self) -> Tensor:
        """(E, T) log-probabilities of the candidates."""
        law = self.prior("target", dist.Categorical(logits=self._target_log_prior))
        return law.expand(self._target_log_prior.shape[:1]).logits

    def _sample_targets(self, logits: Tensor, environments: Tensor) -> Tensor:
        """Draw one of each environment's candidates, and return it as a mask over the latents."""
        law = dist.Categorical(logits=logits[environments, None])
        return self.targets[
            environments[:, None], pyro.sample("target", law, infer={"enumerate": "parallel"})
        ]


@contextmanager
def rows_plate(rows: int, sizes: Tensor | None, device: torch.device) -> Iterator[None]:
    """The rows' plate, in which a minibatch stands for all of its environment."""
    with (
        pyro.plate("rows", rows, dim=-1, device=str(device)),
        pyro.poutine.scale(scale=1.0 if sizes is None else sizes[:, None] / rows),
    ):
        yield


def sample_graph(logits: Tensor) -> Tensor:
    return pyro.sample("graph", dist.Categorical(logits=logits), infer={"enumerate": "parallel"})


def _observed(values: Sites) -> AbstractContextManager[object]:
    return ConditionMessenger(values) if values else nullcontext()


def _conditioned(name: str, otherwise: Value) -> Tensor | Value:
    """The value that ``pyro.condition`` will give a site. The rows are needed before theirs, to fix the latents."""
    given = (handler.data for handler in _PYRO_STACK if isinstance(handler, ConditionMessenger))
    return next((data[name] for data in given if isinstance(data, Mapping) and name in data), otherwise)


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
