"""What can be read from a fit, as arrays, tables and text."""

import os
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from .._environments.new_rows import new_rows
from .._environments.records import Measured
from .._environments.tables import listing
from .._isolation import exclusive
from .._model.guide import Guide, log_density
from .._model.mechanisms import name_of
from .._model.program import Model
from .annotation import annotate
from .attribution import attribute
from .checks import Verdict, judge
from .design import gains
from .draws import to_arviz
from .findings import Findings
from .fitted import Fitted
from .influence import influences
from .links import links
from .record import Record, effects_of
from .sampling import Interventions, sample
from .saving import files
from .shifts import Shifts
from .summary import summarise
from .text import named

VALUES_AT_ONCE = 1 << 20  # bounds the memory of ``log_prob``


class BasePosterior:
    """All of :class:`Posterior` but its pictures, which are drawn from this."""

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def model(self) -> Model:
        """The fitted Pyro program, over ``graphs``.

        It takes the fitted columns in their own units, or a network's codes.

        If it has more latents than ``latent_names``, the last ones are background.
        It is the posterior's own. To train or move it, take ``copy.deepcopy((post.model, post.guide))``.
        """
        return self._record.program.model

    @property
    def guide(self) -> Guide:
        """The model's fitted guide. The probabilities of its ``graph`` site are ``graph_probs``, scaled to sum to 1."""
        return self._record.program.guide

    @property
    def environments(self) -> list[Hashable]:
        """The environments' names, in the order given."""
        return list(self._record.environments)

    @property
    def latent_names(self) -> list[Hashable]:
        """Each latent's name: from ``targets``, or its first single-target environment's, or else ``latent_i``."""
        return list(self._record.latent_names)

    @property
    def mechanisms(self) -> str:
        """``"linear"``, ``"location_scale"``, ``"flow"``, or the name of your class.

        It is the kind that was given; or else the simplest that has every probable departure from a linear one.
        """
        return name_of(self.model._mechanisms.kind)

    @property
    def noise(self) -> bool:
        """Whether the fitted model has measurement noise."""
        return self._record.reliabilities is not None

    @property
    def interventions(self) -> str:
        """``"perfect"`` or ``"soft"``, as given."""
        return self.model._interventions.name

    @property
    def counts(self) -> bool:
        """Whether the values were fitted as counts."""
        return self._record.columns.counts

    @property
    def graphs(self) -> np.ndarray:
        """(K, n, n) booleans, the most probable first. ``[k, i, j]`` means i → j."""
        return self._record.graphs[0].copy()

    @property
    def graph_probs(self) -> np.ndarray:
        """The probabilities of the K ``graphs``. Beyond five latents they sum to less than 1."""
        return self._record.graphs[1].copy()

    @property
    def map_graph(self) -> np.ndarray:
        """The most probable graph, (n, n)."""
        return self.graphs[0]

    @property
    def edge_probs(self) -> np.ndarray:
        """(n, n): the probability of each edge i → j, over all graphs that were weighed, listed or not."""
        return self._record.program.edges.mean(0).numpy().clip(max=1)[: self._record.n, : self._record.n]

    @property
    def target_probs(self) -> np.ndarray:
        """(environments, n): the probability that each environment intervenes on each latent."""
        return self._record.target_probs

    @property
    def latents(self) -> dict[Hashable, np.ndarray]:
        """Each environment's (rows, n) latents, under the most probable graph and without its offsets.

        Those of an outlier are held to the range of the environment's other rows.
        """
        return {name: z.copy() for name, z in zip(self.environments, self._record.latents, strict=True)}

    @property
    def perturbed(self) -> dict[Hashable, np.ndarray]:
        """For each environment, each row's probability that the experiment acted on it.

        It is low for a row that escaped, and for all rows of an experiment that did nothing. It is 0 in the controls.
        """
        return {name: p.copy() for name, p in zip(self.environments, self._record.perturbed, strict=True)}

    def edges(self) -> pd.DataFrame:
        """A row for each ordered pair of latents, the most probable first: cause, effect, probability."""
        return self._pairs(probability=self.edge_probs)

    def links(self) -> pd.DataFrame:
        """A row for each pair of latents, the most probable first.

        After ``first`` and ``second`` come the ``probability`` of an edge either way, its ``prior``, and a ``verdict``:

        - ``"linked"``: the probability is 0.9 or more.
        - ``"unlinked"``: the data rule out all but a faint link, one by which a standard deviation of the cause's noise
          term moves the effect by less than 0.2 of its own, with any curve counted in.
        - ``"undecided"``: neither.

        The last column, ``confounded``, is the probability that a hidden cause acts on both latents. Its prior is 0.1.
        It is NaN where that was not weighed: under soft interventions, beyond 20 latents, and in older files.
        """
        return links(self._record)

    def effects(self) -> pd.DataFrame:
        """What each experiment did to each fitted column, on average over all of its rows.

        The columns are ``environment``, ``column``, ``effect``, and a 90% interval from ``low`` to ``high``. An effect
        is the posterior median, in the control's standard deviations or, for counts, as a log₂ fold change. The
        controls have no rows.
        """
        self._need_columns("effects()", "To see what each experiment did, use plot.changes(post).")
        places, columns = self._record.experiments, pd.Series(self._record.columns.fitted).to_numpy()
        names = {
            "environment": pd.Series(self.environments).to_numpy()[places].repeat(len(columns)),
            "column": np.tile(columns, len(places)),
        }
        values = self._effects[:, places].reshape(3, -1).astype(float)
        return pd.DataFrame(names | dict(zip(("effect", "low", "high"), values, strict=True)))

    def suggest(self, rows: int | None = None) -> pd.DataFrame:
        """Which latent to intervene on next, the best first.

        Beside each ``latent`` is its ``gain``: the expected information about the edges, in nats, from one more perfect
        intervention on it.

        Args:
            rows: the size of that experiment. None takes the median of those that were fitted.
        """
        if rows is not None and (not isinstance(rows, Integral) or rows < 1):
            raise ValueError(f"rows={rows!r} can't be used. Pass a whole number from 1 up, or None.")
        usual = np.median([len(self._record.latents[e]) for e in self._record.experiments] or [1])
        with _reading(self._record.seed):
            found = gains(self._record, int(rows or usual))
        table = pd.DataFrame({"latent": pd.Series(self.latent_names), "gain": found})
        return table.sort_values("gain", ascending=False, kind="stable", ignore_index=True)

    def annotate(self, adata: Any) -> None:
        """Write the result into the AnnData that was fitted, or into a part or a copy of it.

        The latents go to ``.obsm["X_crl"]`` and to a column ``latent_NAME`` each in ``.obs``, beside ``perturbed``. The
        loadings go to ``.varm["crl_loadings"]``, with 0 for columns that were not fitted. A slash in a name becomes an
        underscore. Rows that were not fitted get their latents from :meth:`transform` where that is possible.
        """
        self._need_columns("annotate()", "For each row's latents, use to_frame().")
        annotate(adata, self.to_frame(), self._perturbed_in_order, self.loadings(), self.transform)

    def influence(self, env: Hashable = None) -> pd.DataFrame:
        """Each latent's causal influence on each other, in nats (Definition 5.1 of von Kügelgen et al., 2023).

        The table has the rows and columns of :meth:`edges`. Then come the influence's posterior ``mean``, in which a
        graph without the edge counts as 0, and a 90% interval from ``low`` to ``high``. No rescaling of the latents
        changes it.

        Args:
            env: the name of an environment, whose most probable targets are cut from their parents. None is no
                intervention.
        """
        place = self._place(env)
        cut = (
            np.zeros(1, bool)
            if place is None or self.interventions == "soft"
            else self._record.best_targets[place, : self._record.n]
        )
        with _reading(self._record.seed):
            return self._pairs(probability=self.edge_probs * ~cut, **influences(self._record, place))

    def check(self) -> Verdict:
        """Test the assumptions on the data that were fitted.

        The result has ``ok``, the separate verdicts ``targets_ok`` and ``graph_ok``, and ``findings``.
        Each finding has the name of its ``check``, whether it ``failed`` or
        is only a note, a ``message`` and a ``remedy``.
        """
        return judge(self._record)

    def sample(
        self,
        rows: int,
        *,
        env: Hashable = None,
        do: Mapping[Hashable, Hashable] | None = None,
        seed: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw (rows, d) observations of the fitted columns, and their (rows, n) latents, averaged over graphs.

        Args:
            rows: how many.
            env: the name of an environment. None is no intervention.
            do: further interventions. A latent's name maps to an environment, whose mechanism for it is borrowed; or
                to a number between 0 and 1, the observational quantile at which it is held.
            seed: None gives new rows each time.
        """
        self._need_columns("sample()", "It has no decoder to draw rows with. Use plot.strips(post, envs).")
        if not isinstance(rows, Integral) or rows < 1:
            raise ValueError(f"rows={rows!r} can't be used. Pass a whole number from 1 up.")
        place, interventions = self._place(env), Interventions.read(self._record, do)
        with _reading(int(np.random.default_rng(seed).integers(1 << 62))):
            return sample(self._record, int(rows), place, interventions)

    def attribute(self, x: Any) -> pd.Series:
        """The probability that each latent's mechanism, in new rows, differs from its usual one.

        A latent that only follows its parents has not changed. The mixing is not refitted, and is taken to be the
        same. ``x`` is as in :meth:`transform`, with at least 20 rows from one environment.
        """
        rows = self._new_rows(x)
        self._warn_of_unseen_mechanisms(stacklevel=3)
        with _reading(self._record.seed):
            probabilities = attribute(self._record, rows)[: self._record.n]
        names = pd.Index(self.latent_names, tupleize_cols=False, name="latent")
        return pd.Series(probabilities, names, name="probability")

    def loadings(self) -> pd.DataFrame:
        """How strongly each fitted column, a row of the table, responds to each latent.

        An entry is the column's change, in its observational standard deviations, for each unit by which that latent
        alone rises. It is the slope over the range from the observational rows to those of the latent's experiments.
        """
        self._need_columns("loadings()", "To see what each latent is, use plot.strips(post, envs).")
        columns, latents = (
            pd.Index(names, tupleize_cols=False, name=name)
            for names, name in ((self._record.columns.fitted, "column"), (self.latent_names, "latent"))
        )
        return pd.DataFrame(self._record.loadings, columns, latents, copy=True)

    def to_frame(self) -> pd.DataFrame:
        """All rows, with the input's order and index: a column ``environment``, then one for each latent.

        If a latent is itself named "environment", the first column's name gains an underscore.
        """
        first, *rest = self._record.indices
        names = pd.Index(self.latent_names, dtype=object, tupleize_cols=False)
        frame = pd.DataFrame(np.concatenate(self._record.latents), index=first.append(rest), columns=names)
        label = "environment"
        while label in self.latent_names:
            label += "_"
        sizes = [len(z) for z in self._record.latents]
        frame.insert(0, label, pd.Series(self.environments).repeat(sizes).to_numpy())
        return frame.set_axis(frame.columns.infer_objects(), axis=1).iloc[self._record.order]

    def transform(self, x: Any, env: Hashable = None) -> np.ndarray:
        """The (rows, n) latents of new rows, from any environment, under the most probable graph.

        The columns of a DataFrame or an AnnData are matched by name. An array holds all the columns that were
        given, in their order, or just the fitted ones. If the rows are from a fitted environment, name it as
        ``env`` to take away any offsets that were found in its columns. After a fit of images, or with an ``encoder``,
        ``x`` holds rows like those that were fitted.
        """
        place = None if env is None else self._position(env)
        return Fitted(self.model, self.guide).unmix(self._new_rows(x), place)[:, : self._record.n]

    def log_prob(self, x: Any, env: Hashable) -> np.ndarray:
        """Each row's log-density in the environment named ``env``, in the data's own units.

        It is that of the most probable graph and targets, with the mechanisms at their posterior mean. Under
        noise it is importance-sampled, and leaves out any column that is clamped in that environment.

        Raises:
            ValueError: if there is no noise and there are more columns than latents, as the rows then have no density.
        """
        self._need_columns(
            "log_prob()", "To ask which mechanisms have changed in new rows, use attribute(x)."
        )
        place = self._position(env)
        d, n = len(self._record.columns.fitted), len(self._record.all_names)
        if d > n and not self.noise:
            raise ValueError(
                f"With {d} columns and {n} latents the rows lie on a surface and have no density. "
                f"For log_prob, fit {n} columns, chosen with columns=, or pass noise=True."
            )
        rows, observation = new_rows(x, self._record.columns), self.model._observation
        if not self.noise and np.isnan(rows.values[:]).any():
            raise ValueError(
                "x has missing values, and without noise only a whole row has a density. Drop those rows."
            )
        if not len(rows):
            return np.zeros(0)
        best = self.model.graphs.new_zeros(1, dtype=torch.long)
        with _reading(self._record.seed):
            parts = [
                log_density(self.model, self.guide, part, place, best)
                for values, known in rows
                for part in observation.prepared(torch.from_numpy(values), torch.from_numpy(known)).split(
                    VALUES_AT_ONCE // d
                )
            ]
        return torch.cat(parts, 1)[0].numpy()

    def summary(self) -> str:
        """The result in a few lines. ``print(post)`` shows the same."""
        return summarise(self._record, self.graphs, self.graph_probs, self.edges())

    def to_arviz(self) -> Any:
        """Draws of the graph, edges, targets and mechanisms. The modes fill the chains by their weights.

        Some held-out rows are the observed data, with their log-likelihood and predictive draws.

        Returns an ``InferenceData`` under ArviZ 0.x and a ``DataTree`` under 1.x.
        """
        with _reading(self._record.seed):
            return to_arviz(self._record)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically. It holds every row's latents, from which a table's rows can be rebuilt."""
        files.write(self._record, Path(path).expanduser())

    def __repr__(self) -> str:
        return self.summary()

    @property
    def _findings(self) -> Findings:
        return Findings.of(self._record, self._effects)

    @property
    def _perturbed_in_order(self) -> np.ndarray:
        return np.asarray(np.concatenate(self._record.perturbed)[self._record.order])

    @cached_property
    def _effects(self) -> np.ndarray:
        """(3, E, d). A file of format 1 has neither effects nor rows, so the fit simulates those."""
        record = self._record
        if record.effects is not None:
            return record.effects
        with _reading(record.seed):
            sizes = [len(z) for z in record.latents]
            shifts = Shifts.simulated(Fitted(self.model, self.guide), sizes, record.observational)
        return effects_of(record.program, shifts, record.latents, record, record.environments)

    def _new_rows(self, x: Any) -> Measured:
        encoder, columns = self._record.encoder, self._record.columns
        if encoder is None:
            return new_rows(x, columns)
        with _reading(self._record.seed):
            codes = encoder(x, columns.layer)
        return Measured(codes, np.zeros((len(codes), 1)))

    def _need_columns(self, method: str, remedy: str) -> None:
        if self._record.encoder is not None:
            raise ValueError(
                f"{method} needs a model of each column, and this fit models only the codes that a network gives the "
                f"rows. {remedy}"
            )

    def _position(self, env: Hashable) -> int:
        if not isinstance(env, Hashable) or env not in self.environments:
            raise ValueError(f"No environment is named {env!r}. Pass one of {listing(self.environments)}.")
        return self.environments.index(env)

    def _place(self, env: Hashable) -> int | None:
        if env is not None:
            return self._position(env)
        self._warn_of_unseen_mechanisms(stacklevel=4)
        return self._record.observational

    def _warn_of_unseen_mechanisms(self, stacklevel: int) -> None:
        if unseen := [self.latent_names[j] for j in np.flatnonzero(self._record.best_targets.all(0))]:
            warnings.warn(
                f"Every environment intervenes on {named('latent', unseen)}, so its usual mechanism is only the "
                "prior's guess. Fit with an environment that leaves it alone.",
                stacklevel=stacklevel,
            )

    def _pairs(self, **matrices: np.ndarray) -> pd.DataFrame:
        names = pd.Series(self.latent_names).to_numpy()
        cause, effect = np.nonzero(~np.eye(len(names), dtype=bool))
        table = pd.DataFrame({"cause": names[cause], "effect": names[effect]})
        table = table.assign(**{name: matrix[cause, effect] for name, matrix in matrices.items()})
        return table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)


@contextmanager
def _reading(seed: int) -> Iterator[None]:
    with exclusive(seed), torch.no_grad():
        yield
