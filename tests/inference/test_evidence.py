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
