"""The names that scripts import from DeepEP, beyond its buffers."""

import fnmatch
import importlib
import re
from pathlib import Path

import pytest
import torch.distributed as dist

import deep_ep
import hybrid_ep_cpp
from deep_ep import _absent
from shunter import ShunterError


def test_the_first_api_is_also_where_version_2_1_keeps_it():
    assert importlib.import_module("deep_ep.buffers.legacy").Buffer is deep_ep.Buffer


@pytest.mark.parametrize(("per_node", "physical", "logical"), [(4, (1, 4), (1, 4)), (2, (2, 2), (2, 2))])
def test_a_group_has_domain_sizes_before_it_has_a_buffer(rank, per_node, physical, logical):
    group = dist.new_group()
    with rank.settings(per_node):
        assert deep_ep.get_physical_domain_size(group) == physical
    if rank.number == 0:
        # Later questions are not collective.
        assert deep_ep.get_logical_domain_size(group) == logical
        assert deep_ep.utils.envs.get_logical_domain_size(group, allow_hybrid_mode=False) == (1, 4)
    dist.destroy_process_group(group)


def test_every_absent_name_gives_its_reason_and_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/migration.md").read_text()
    listed = set(re.findall(r"`([\w*]+)`", page.partition("## Names that are not implemented")[2]))
    classes = {name: getattr(deep_ep, name) for name in deep_ep.__all__} | {"Runtime": deep_ep._C.Buffer}
    classes |= {name: getattr(hybrid_ep_cpp, name) for name in hybrid_ep_cpp.__all__}
    assert len(_absent.REASONS) > 60
    for full_name, reason in _absent.REASONS.items():
        owner, _, name = full_name.rpartition(".")
        assert any(fnmatch.fnmatchcase(name, pattern) for pattern in listed), full_name
        with pytest.raises((ShunterError, ImportError), match=f"{name} is not implemented: {re.escape(reason)}"):
            if owner in classes:
                assert not hasattr(classes[owner], name)
                getattr(classes[owner], name)
            elif owner == "deep_ep.utils":
                importlib.import_module(full_name)
            else:
                getattr(importlib.import_module(owner), name)()
