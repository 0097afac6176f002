import torch

from pyro_crl._inference.initialise.reduce import fit_reduction, unexplained
from pyro_crl._inference.rows import Rows
from pyro_crl._inference.training import Stage


def test_the_autoencoder_trains_with_more_environments_than_a_batch_has_rows():
    z = torch.randn(600, 20, 1, dtype=torch.float64)
    rows = Rows.split(list(torch.cat([z, z.square(), z.tanh()], 2)))
    assert max(unexplained(fit_reduction(rows, 1, Stage("", 0.015, 200, 0, False)), rows)) < 0.05
