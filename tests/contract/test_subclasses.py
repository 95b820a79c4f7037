"""Tensor subclasses go through every op, forward and backward."""

import pytest
import torch
from torch.testing import assert_close

from tests.contract.catalogue import FIRST, every_op, layer_and_input, results_of
from tests.harness import kernels


@every_op
@pytest.mark.xdist_group("models")
def test_a_batch_from_monai_keeps_its_metadata(name):
    data = pytest.importorskip("monai.data")
    layer, input = layer_and_input(name)
    batch = data.list_data_collate([data.MetaTensor(one, meta={"scan": at}) for at, one in enumerate(input)])
    found = results_of(layer, layer, batch)
    assert (found[0].is_batch, found[0].meta["scan"].tolist()) == (True, [0, 1, 2])
    assert_close([one.as_subclass(torch.Tensor) for one in found], list(results_of(layer, layer, input)))


class Stubborn(torch.Tensor):
    new_empty = new_zeros = new_empty_strided = data_ptr = None


@pytest.mark.parametrize("name", FIRST)
def test_the_kernels_call_no_method_of_a_subclass(name):
    layer, input = layer_and_input(name)
    with kernels():
        found = results_of(layer, layer, input.as_subclass(Stubborn))
    assert type(found[0]) is Stubborn
    assert_close([one.as_subclass(torch.Tensor) for one in found], list(results_of(layer, layer, input)))
