import gc
import os
import sys
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase

import matplotlib
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from matplotlib import pyplot
from matplotlib.text import Text
from torch.nn.functional import pad

import pyro_crl
from pyro_crl import Model, Posterior
from pyro_crl._environments.knowledge import Knowledge
from pyro_crl._environments.records import Columns
from pyro_crl._inference.effort import EFFORTS, Effort
from pyro_crl._inference.graphs.evidence import Evidence
from pyro_crl._inference.graphs.posterior import weigh_graphs
from pyro_crl._inference.initialise.matching import match
from pyro_crl._inference.laplace.at_mode import approximate
from pyro_crl._inference.layout import Layout
from pyro_crl._inference.program import Program
from pyro_crl._inference.request import Notes
from pyro_crl._inference.rows import Rows
from pyro_crl._isolation import isolated
from pyro_crl._model import conjugate
from pyro_crl._model.families import terms_of
from pyro_crl._model.flow import Flow
from pyro_crl._model.guide import Guide
from pyro_crl._posterior.diagnostics import Diagnostics
from pyro_crl._posterior.fitted import Fitted
from pyro_crl._posterior.provenance import Provenance
from pyro_crl._posterior.record import Record

matplotlib.use("agg")
# Tests run side by side, so each takes one thread, as do the processes that it starts.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
gc.set_threshold(20_000)  # at the usual pace, searching the libraries' objects takes a twentieth of the time

NAMES = ["drug", "control", "heat"]
HASTY = Effort(2, 1, 2, 2, 1, length=0.07)


def settings():
    return (
        sorted(pyro.get_param_store().keys()),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.distributions.Distribution._validate_args,
        pyro.distributions.is_validation_enabled(),
        pyro.infer.is_validation_enabled(),
        pyro.poutine.is_validation_enabled(),
    )


@pytest.fixture(autouse=True)
def unchanged_settings():
    """Seeds every test, and fails any that changes global settings."""
    torch.manual_seed(0)
    before = settings()
    yield settings
    assert settings() == before


@pytest.fixture
def hasty(monkeypatch):
    """``infer`` with too few steps to fit well, for tests of everything but the fit."""
    monkeypatch.setitem(EFFORTS, "quick", HASTY)
    return lambda envs, **given: pyro_crl.infer(envs, **{"effort": "quick", "progress": False, **given})


@pytest.fixture
def few_predictions(monkeypatch):
    """``to_arviz`` predicts two rows of each environment, for tests of its other groups."""
    monkeypatch.setattr("pyro_crl._posterior.draws.OBSERVED_ROWS", 2)


@pytest.fixture
def two_are_many(monkeypatch):
    """Two latents get the model and the expansion of more than twenty."""
    for name, module in list(sys.modules.items()):
        if name.startswith("pyro_crl") and hasattr(module, "MAX_FULL"):
            monkeypatch.setattr(module, "MAX_FULL", 1)


@pytest.fixture(scope="session")
def truth():
    return pyro_crl.simulate(rows=1500, weights=[[0, 1.2], [0, 0]], intervened_means=[-2, 2], seed=1)


@pytest.fixture(scope="session")
def frames(truth):
    """The truth's data as users hold them: named, indexed, with the control in the middle."""
    tables = [truth.envs[e] * [1000, 0.001] + [5, -3] for e in (1, 0, 2)]
    return {
        name: pd.DataFrame(
            x, columns=["u", "v"], index=pd.Index([f"{name}{i}" for i in range(len(x))], name="id")
        )
        for name, x in zip(NAMES, tables, strict=True)
    }


@pytest.fixture(scope="session")
def true_latents(truth):
    return {name: truth.latents[e] for name, e in zip(NAMES, (1, 0, 2), strict=True)}


@pytest.fixture(scope="session")
def post(frames):
    return pyro_crl.infer(frames, observational="control", effort="quick", progress=False, device="cpu")


@pytest.fixture
def awkward(post):
    """The usual fit, under names that a page or a plot might take for markup."""
    environments = ("<b>bold</b>", r"$x_1$ \frac{ $", "<script>document.title = 'run'</script>")
    columns = ("crème & brûlée", "<img src=x>")
    record = replace(
        post._record,
        environments=environments,
        latent_names=environments[:2],
        columns=Columns(columns, columns),
        provenance=Provenance.of(observational=environments[2], seed=7),
    )
    return Posterior(record)


@pytest.fixture
def exact():
    """The posterior of observed latents, given their graph and targets: what ``infer`` gives if its flow is perfect."""

    @torch.no_grad()
    def build(latents, graph, targets, **changes):
        n, places, tables = len(graph), tuple(range(len(latents))), [torch.as_tensor(z) for z in latents]
        model = Model(n, graphs=[graph], targets=targets, mixing="identity").double()
        scatter = torch.stack([u.T @ u for u in (pad(z, (0, 1), value=1.0) for z in tables)])
        guide = Guide(model, conjugate.posterior(scatter[None], model.graphs, model.targets[:, 0]))
        names = tuple(ascii_lowercase[:n])
        record = Record(
            Program.of(model, (guide, guide), model.graphs.double().expand(2, n, n), torch.full((n, n), 0.5)),
            Notes(1.0, 0, [], True, None, None, True, [1.0] * n),
            Diagnostics.of(Fitted(model, guide), Rows.split(tables)),
            places,
            0,
            places,
            names,
            Columns(tuple(range(n)), tuple(range(n))),
            tuple(latents),
            (),
            (),
            np.zeros(0),
            np.eye(n),
            None,
            "default",
            0,
            Provenance.of(),
            [],
            np.stack([z[:10] for z in latents]),
        )
        return Posterior(replace(record, **changes))

    return build


@pytest.fixture(scope="session")
def wide():
    """Few rows of three latents in six columns, and a hasty fit that leaves real doubt."""
    envs = pyro_crl.simulate(3, n_columns=6, rows=60, seed=2).envs
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EFFORTS, "quick", HASTY)
        return envs, pyro_crl.infer(envs, effort="quick", progress=False)


@pytest.fixture
def words():
    """Draws a figure, and gives its text. Closes all figures afterwards."""

    def read(figure):
        figure.draw_without_rendering()
        return [text.get_text() for text in figure.findobj(Text) if text.get_visible() and text.get_text()]

    yield read
    pyplot.close("all")


@pytest.fixture
def data_folder():
    if "PYRO_CRL_DATA" not in os.environ:
        pytest.skip("PYRO_CRL_DATA is not set")
    return Path(os.environ["PYRO_CRL_DATA"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def layout_of():
    def build(targets, model=Model):
        count, n = targets.shape
        known = {e: int(row.argmax()) if row.any() else None for e, row in enumerate(targets)}
        return Layout.of(Knowledge(n, 1, (), known, tuple(range(count)), None), n, 0, "cpu", model)

    return build


@pytest.fixture
def unmixed(layout_of):
    """A mode and the codes for a simulation's latents, of which only an affine map is unknown."""

    def build(truth, mechanisms="linear", model=Model):
        layout, rows = (
            layout_of(truth.targets, model),
            Rows.split([torch.tensor(z) for z in truth.latents.values()]),
        )
        flow = Flow(1, layout.n)
        flow.affine.matrix.data[:] = torch.eye(layout.n, layout.n + 1)
        offsets, codes = torch.zeros(truth.targets.shape), replace(rows, values=rows.values.float())
        return match(flow, codes, offsets, layout, possible_terms(mechanisms, layout.n)), codes

    return build


def possible_terms(mechanisms, n):
    return terms_of(mechanisms, n).to(torch.zeros(()).double())


@pytest.fixture
def approximated(unmixed):
    """The Laplace approximation at that mode."""

    def build(truth, mechanisms="linear", model=Model):
        mode, codes = unmixed(truth, mechanisms, model)
        with isolated(0):
            return approximate(mode, possible_terms(mechanisms, mode.layout.n), codes, rounds=2)

    return build


@pytest.fixture
def graphs_of():
    """The posterior over graphs, given one Laplace approximation."""

    def weigh(found):
        layout = found.laplace.saturated.layout
        return weigh_graphs(
            [Evidence.of(found.likelihoods, found.coefficients, layout.allowed)], layout.graph_prior
        )

    return weigh


@pytest.fixture
def unvalidated():
    """As in a fit, for tests that call its parts: a check of values can't run under ``vmap``."""
    with isolated(0):
        yield
