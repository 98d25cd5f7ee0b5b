"""Placement tables, and the step that turns ids into seats."""

import gc

import pytest
import torch
from ranks import variables

from shunter import RefusedError, ShunterError, _group, _library
from shunter._placement import Placement, Placer


def tables():
    first = Placement(6, [[0, 1], [2, 0], [3, 4, 5], [0]])
    return first, Placement(6, [[5, 4, 3], [], [5, 2], [1, 0, 5]], [[1, 1, 1], [], [2, 1], [1, 1, 1]])


def test_a_planned_table_survives_its_file(tmp_path):
    table = Placement.plan(torch.tensor([60.0, 10, 10]), ranks=2, replicas=1, nodes=[0, 1])
    assert sorted(table.ranks) == [(0, 1), (0, 2)] and table.shares is None and table.seats_per_rank == 2
    for saved in (table, *tables()):
        saved.save(tmp_path / "t\udcffble")
        assert Placement.load(tmp_path / "t\udcffble") == saved
    assert Placement.default(5, 2).ranks == ((0, 1), (2, 3, 4))


def test_bad_tables_are_named(tmp_path):
    for phrase, make in {
        "expert 1 is on no rank": lambda: Placement(3, [[0], [2]]),
        r"ranks\[0\] must be a sequence": lambda: Placement(2, [0, 1]),
        "counts must be a sequence of whole numbers": lambda: Placement.plan([0.5, 1], 2),
        "can have from 0 to 2": lambda: Placement.plan([1, 1], 2, 3),
        "no such file": lambda: Placement.load(tmp_path / "absent"),
        "not a regular file": lambda: tables()[0].save(tmp_path),
    }.items():
        with pytest.raises(ShunterError, match=phrase):
            make()


def test_seats_follow_the_table_in_force(rank):
    def all_gather(mine):
        everyone = [None] * rank.size
        torch.distributed.all_gather_object(everyone, mine)
        return everyone

    with variables(SHUNTER_DEVICE=rank.device.type):
        group = _group.join(rank.number, rank.size, all_gather, 32 << 20)
    first, second = tables()
    placer = Placer(group, first, seats_per_rank=4)
    ids = (torch.arange(210, device=group.where) % 7 - 1).view(70, 3)

    def check(table, placer):
        seats = placer.place(ids)
        experts = [e for held in table.ranks for e in (*held, *[-2] * (4 - len(held)))]
        assert torch.equal(torch.tensor([*experts, -1])[seats.cpu()], ids.cpu())
        assert len(seats.unique()) == 1 + sum(map(len, table.ranks)) and placer.placement == table

    assert placer.seats == 16 and placer.place(ids[:0]).shape == (0, 3)
    check(first, placer)
    for phrase, odd in (("holds another placement table", first), ("must be a Placement, not str", "table.json")):
        with pytest.raises(RefusedError, match=phrase) as caught:
            placer.swap(odd if rank.number == 2 else second)
        assert caught.value.ranks == (2,)
        check(first, placer)
    placer.swap(second)
    check(second, placer)
    number = placer.number
    del placer, caught
    gc.collect()
    assert Placer(group, first).number == number + 1
    assert "Table" not in _library.control("placer", Number=group.number, Placer=number)
    group.close()
