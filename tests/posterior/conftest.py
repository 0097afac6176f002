from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from pyro_crl import Model, Posterior
from pyro_crl._environments.records import Columns
from pyro_crl._inference.program import Program
from pyro_crl._inference.request import Notes
from pyro_crl._inference.rows import Rows
from pyro_crl._model import conjugate
from pyro_crl._model.program import Guide
from pyro_crl._posterior.diagnostics import Diagnostics
from pyro_crl._posterior.fitted import Fitted
from pyro_crl._posterior.provenance import Provenance
from pyro_crl._posterior.record import Record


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
