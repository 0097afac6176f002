import pytest
import torch

from pyro_crl._inference.initialise.clean import dequantised, tame
from pyro_crl._inference.moments import measure
from pyro_crl._inference.rows import Rows
from pyro_crl._model.flow import Flow


def test_batches_draw_every_row_and_keep_environments_apart():
    rows = Rows.split([torch.arange(20.0)[:, None], 100 + torch.arange(30.0)[:, None]])
    first, second = rows.batch(1000)
    assert first.unique().tolist() == list(range(20)) and second.unique().tolist() == list(range(100, 130))
    assert rows[rows.held_out].sizes.tolist() == [4, 6]


def test_wild_rows_are_found_and_a_small_distant_environment_is_kept():
    thin = torch.tensor([[1, 1], [0, 0.001]]).double()
    large, small = torch.randn(5000, 2).double() @ thin, (torch.randn(50, 2).double() + 100) @ thin
    large[3, 0], large[9], small[5, 1] = 1e30, torch.tensor([9.0, -9.0]), -1e6
    assert (~tame(Rows.split([large, small]), 2)).nonzero().flatten().tolist() == [3, 9, 5005]


@pytest.mark.parametrize("size", [30, 5000])
def test_the_moments_leave_out_stray_rows_only(size):
    x = torch.randn(2, size, 2)
    x[1, 4], x[1, 7] = torch.tensor([1e5, 0]), torch.tensor([50.0, 0])
    moments, kept = measure(Flow(2, 2), Rows.split(list(x)))
    assert (~kept).nonzero().flatten().tolist() == [size + 4, size + 7]
    assert moments.scatter[0, :, -1, -1].tolist() == [size, size - 2]


def test_only_tied_columns_are_spread_and_only_within_their_step():
    x = torch.randn(500, 2).double()
    x[:, 1] = (3 * x[:, 1]).round() * 10
    change = dequantised(Rows.split([x])).values - x
    assert not change[:, 0].any() and 4.9 < change[:, 1].abs().max() <= 5


def test_copies_that_take_turns_give_the_same_moments(monkeypatch):
    rows, flow = Rows.split(list(torch.randn(2, 300, 2))), Flow(3, 2)
    rows.values[5] = 30
    flow.adapt(rows.values.T, torch.tensor([0, 0.3, 0.6]))
    together, kept = measure(flow, rows)
    monkeypatch.setattr("pyro_crl._model.flow.VALUES_AT_ONCE", 1)
    in_turn, kept_in_turn = measure(flow, rows)
    assert len(flow.batches(600)) == 3 and not kept[5] and torch.equal(kept, kept_in_turn)
    torch.testing.assert_close(vars(in_turn), vars(together), rtol=1e-5, atol=1e-3)


def test_thinning_spreads_over_a_large_environment_and_keeps_a_small_one():
    rows = Rows.split([torch.arange(size)[:, None] for size in (100, 7, 25)]).thinned(10)
    assert rows.sizes.tolist() == [10, 7, 10]
    assert rows.values[:10, 0].tolist() == list(range(0, 100, 10))
