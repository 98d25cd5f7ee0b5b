"""What does not wait for a call that another thread is making."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import layers
import torch
import torch.distributed as dist
from ranks import variables
from reference import Batch

import shunter


def test_questions_and_close_do_not_wait_for_another_threads_call(rank):
    with rank.settings(rank.size), variables(SHUNTER_TIMEOUT=3600):
        group = shunter.ExpertGroup(8)
    seating = group.seat(shunter.Placement(8, [[0, 1, 2], [3, 0, 4], [7, 6, 5], [4, 1]]))
    x, ids, weights, _ = layers.inputs(Batch((19, 5, 32, 7), experts=8), group)
    rank.settle()
    # On a GPU the call holds up its stream, so the questions need another.
    aside = torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else contextlib.nullcontext()

    def ask():
        with aside:
            group.check()
            assert group.lost() == [] and not group.lacking(ids, seating=seating).any()

    ask()
    if group.rank == 0:
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(group.dispatch, x, ids, weights, seating=seating)
            time.sleep(0.3)
            ask()
            assert not call.done()
            group.close()
            assert isinstance(call.exception(), shunter.ShunterError)
    dist.barrier()
    group.close()
