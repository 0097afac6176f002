from functools import partial

import pytest
import torch

from pyro_crl._model import flow as flow_module
from pyro_crl._model.flow import Flow
from pyro_crl._model.layers import Affine, Coupling, QuantileSpline, Spline, Whitening

COPY = torch.tensor([2, 0, 2])
CASES = [(kind, n) for kind in (Affine, Whitening, Spline, QuantileSpline, Coupling, Flow) for n in (1, 2, 5)]
CASES.remove((Coupling, 1))


def bent(kind, n):
    """A layer far from its start, and rows that reach into its tails."""
    layer = (kind(3, 2, n) if kind in (Affine, Spline, Coupling) else kind(3, n)).double()
    sample = torch.randn(3, n, 500).double().exp()
    if kind is Whitening:
        layer.adapt(sample)
    elif kind in (QuantileSpline, Flow):
        layer.adapt(sample[0], torch.tensor([0, 0.5, 1]).double())
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return layer, 3 * torch.randn(3, n, 40).double()


def both_ways(layer):
    if isinstance(layer, Flow):
        return partial(layer, copy=COPY), partial(layer.inverse, copy=COPY)
    last = layer.maps(COPY)[-1]
    return last, last.inverse


@pytest.mark.parametrize(("kind", "n"), CASES)
def test_inverse(kind, n):
    layer, x = bent(kind, n)
    forward, inverse = both_ways(layer)
    y = forward(x)[0]
    assert not torch.allclose(x, y, atol=0.01)
    torch.testing.assert_close(inverse(y), x, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("kind", "n"), CASES)
def test_log_determinant_against_autograd(kind, n):
    layer, x = bent(kind, n)
    y, log_det = both_ways(layer)[0](x.requires_grad_())
    jacobian = torch.stack([torch.autograd.grad(y[:, i].sum(), x, retain_graph=True)[0] for i in range(n)], 1)
    torch.testing.assert_close(log_det.expand(3, 40), jacobian.permute(0, 3, 1, 2).slogdet()[1])


def test_a_copy_learns_from_its_own_loss_alone():
    flow, x = bent(Flow, 3)
    y, log_det = flow(x)
    (y[1].square().sum() - log_det[1].sum() + flow.penalty()[1]).backward()
    for parameter in filter(lambda p: p.requires_grad, flow.parameters()):
        assert parameter.grad[1].any() and not parameter.grad[[0, 2]].any()


def test_selected_copies_and_chunked_rows_give_the_same_values(monkeypatch):
    flow, _ = bent(Flow, 2)
    x = torch.randn(2, 3000).double()
    whole = flow(x, COPY)
    monkeypatch.setattr(flow_module, "ROWS_AT_ONCE", 1)
    torch.testing.assert_close(flow.select(COPY)(x), whole)


def test_tied_quantiles_leave_the_spline_finite():
    spline = QuantileSpline(1, 1)
    x = torch.randint(2, (1, 1, 200)).float()
    spline.adapt(x, torch.ones(1))
    assert all(value.isfinite().all() for value in spline.maps(COPY[1:2])[0](x))


def test_a_flow_that_is_flat_amid_the_rows_does_not_magnify_a_stray_one():
    """Each spline dips where the rows are, and each affine map makes up for the slope that is left there."""
    flow = Flow(1, 21).double().requires_grad_(False)
    flow.spline.bends[..., 28:37] = -0.7
    flow.affine.matrix[:, :, 0, 0] /= flow.spline.maps(COPY[1:2])[0].slopes[0, 0, 32]
    rows = torch.tensor([1e-6, 1e3, 1e3 + 1]).double().expand(21, -1)
    near, far, further = flow(rows)[0][0, 0].tolist()
    assert further - far == pytest.approx(near / 1e-6, rel=0.01)
