import torch

from pyro_crl._inference.neural.evidence import discount_luck

REFINED = torch.tensor([2, 0])


def test_a_lag_counts_in_units_of_its_spread_and_other_graphs_keep_their_distance():
    luck = torch.tensor([[1000.0], [0], [-500]])
    scores = luck + torch.tensor([[-300.0, -7, 0], [-100, -7, 0], [100, 93, 0]])
    expected = torch.tensor([[-1.5, -7, 0], [-0.5, -7, 0], [0.5, -6.5, 0]])
    assert torch.allclose(discount_luck(scores, REFINED, torch.tensor([0, 0, 1])), expected)


def test_restarts_that_agree_within_a_nat_are_left_as_they_are():
    scores = torch.tensor([[-30.0, 2, 5], [-29.5, -1, 5]])
    assert torch.allclose(discount_luck(scores, REFINED, torch.tensor([0, 0])), scores - 5)


def test_a_graph_that_lags_far_and_unevenly_is_measured_by_the_luck_of_the_others():
    scores = torch.tensor([[0.0, -2, -4, -400], [0, 0, 0, -200], [0, -4, -8, -600]])
    assert torch.allclose(
        discount_luck(scores, torch.arange(4), torch.zeros(3, dtype=torch.long)), scores / 4
    )
