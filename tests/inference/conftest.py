from dataclasses import dataclass

import numpy as np
import pytest
import torch

from pyro_crl._environments.knowledge import read_knowledge
from pyro_crl._environments.read import read
from pyro_crl._inference.initialise.targets import find_targets
from pyro_crl._inference.layout import Layout
from pyro_crl._inference.moments import Moments
from pyro_crl._inference.rows import Rows


@dataclass
class Problem:
    """Linearly mixed latents with their inferred targets. The truth is renamed to match the heads."""

    rows: Rows
    moments: Moments
    layout: Layout
    heads: torch.Tensor
    latents: torch.Tensor
    graph: np.ndarray
    targets: np.ndarray


@pytest.fixture
def linearly_mixed():
    def build(truth, observational=0, max_targets=1, pairs=None):
        n, data = len(truth.graph), read(truth.latents, observational, None)
        knowledge = read_knowledge(data, n, max_targets, None, pairs, None)
        z = Rows.split([torch.tensor(z) for z in data.values])
        rows = Rows(z.values @ torch.randn(n, n).double() + 3, z.environment, z.held_out)
        moments = Moments.of(rows.values.T[None], torch.zeros(1, len(rows.values)), rows)
        layout, heads = find_targets(moments, Layout.of(knowledge, n, observational, rows.values.device), 1)
        order = [int(truth.targets[e].argmax()) for e in layout.anchors if e >= 0]
        order += [i for i in range(n) if i not in order]
        graph = truth.graph[np.ix_(order, order)]
        return Problem(rows, moments, layout, heads, z.values[:, order], graph, truth.targets[:, order])

    return build
