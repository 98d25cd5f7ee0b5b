"""A large output's memory is used again only when nobody can tell."""

import pytest
import torch

from shunter._recycler import Recycler

SHAPE = (4100, 4096)


def test_a_freed_output_serves_one_of_about_its_size():
    recycler = Recycler()
    first = recycler.empty(SHAPE, torch.bfloat16)
    first[0, 0] = 7
    del first
    second = recycler.empty((4110, 4096), torch.bfloat16)
    assert second[0, 0] == 7 and second.is_contiguous() and second._base is None
    second.untyped_storage().resize_(0)
    del second
    assert recycler.empty(SHAPE, torch.bfloat16).untyped_storage().nbytes() == 34 << 20


HOLDERS = {
    "itself": lambda tensor: tensor,
    "view": lambda tensor: tensor[5:],
    "detached": torch.Tensor.detach,
    "storage": torch.Tensor.untyped_storage,
    "numpy": torch.Tensor.numpy,
    "dlpack": torch.utils.dlpack.to_dlpack,
    "autograd": lambda tensor: tensor[:1] * torch.ones(1, requires_grad=True),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_is_held_is_left_alone(holder):
    recycler = Recycler()
    first = recycler.empty(SHAPE, torch.float16)
    address, _held = first.data_ptr(), HOLDERS[holder](first)
    del first
    assert recycler.empty(SHAPE, torch.float16).data_ptr() != address


@pytest.mark.parametrize("change", [torch.Tensor.share_memory_, torch.Tensor.numpy], ids=["shared", "numpy"])
def test_a_storage_that_is_no_longer_ordinary_is_not_given_out(change):
    recycler = Recycler()
    change(recycler.empty(SHAPE, torch.float16))
    storage = recycler.empty(SHAPE, torch.float16).untyped_storage()
    assert storage.resizable() and not storage.is_shared()
