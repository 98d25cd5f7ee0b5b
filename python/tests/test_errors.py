"""A bad argument on one rank fails that call on all ranks, with the reason, and nothing else."""

import contextlib
import functools
import os
import pickle
import re
from unittest import mock

import pytest
import torch
from ranks import local_buffers, variables
from reference import BF16, Batch, dispatch, low_latency_round_trip, round_trip, same

import deep_ep
import shunter

TOKENS = (8, 8, 8, 8)


def bad_id(ids):
    ids = ids.clone()
    ids[3, 2] = 16
    return ids


def freed(handle):
    handle = [tensor.clone() for tensor in handle]
    handle[1].untyped_storage().resize_(0)
    return handle


# Each case has the call, the argument that rank 2 spoils, how, and a part of the message.
CASES = [
    ("dispatch", "x", lambda x: x.T.contiguous().T, "x must be contiguous"),
    ("dispatch", "x", lambda x: (x, x), "scales of x must be"),
    ("dispatch", "x", lambda x: x[:, :8].contiguous(), "rows of 16 bytes"),
    ("dispatch", "x", lambda x: x.half(), "rows of FP16"),
    ("dispatch", "topk_idx", lambda ids: ids.int(), "topk_idx must be torch.int64"),
    ("dispatch", "topk_weights", lambda weights: weights[1:], r"shape \[8, 4\], not \[7, 4\]"),
    ("dispatch", "num_tokens_per_expert", lambda _: None, "needs a handle"),
    ("dispatch", "expert_alignment", lambda _: 0, "expert_alignment is 0"),
    ("dispatch", "config", lambda _: "fast", "num_sms"),
    ("dispatch", "colour", lambda _: 1, "keyword colour"),
    ("combine", "x", lambda x: x.float(), "x must be torch.bfloat16"),
    ("combine", "x", lambda x: x[1:], "the handle's dispatch delivered"),
    ("combine", "handle", lambda _: None, "the handle is not one"),
    ("combine", "handle", freed, "plan's memory is null"),
    ("combine", "bias", lambda _: 1.0, "bias must be a tensor"),
    ("low_latency_dispatch", "topk_idx", bad_id, "token 3, choice 2 has the id 16"),
    ("low_latency_dispatch", "topk_idx", lambda ids: ids[1:], "topk_idx must have the shape"),
    ("low_latency_dispatch", "num_max_dispatch_tokens_per_rank", lambda _: 7, "8 tokens, but the cap is 7"),
    ("low_latency_dispatch", "num_experts", lambda _: 1 << 20, "number of experts"),
    ("low_latency_dispatch", "use_ue8m0", lambda _: True, "use_ue8m0 needs round_scale"),
    ("low_latency_dispatch", "use_nvfp4", lambda _: True, "use_nvfp4 and use_fp8 exclude each other"),
    ("low_latency_dispatch", "use_mxfp4", lambda _: True, "keyword use_mxfp4"),
    ("low_latency_combine", "topk_idx", lambda ids: ids.flip(1), "may only change to -1"),
    ("low_latency_combine", "overlap", lambda _: True, "needs either src_signals or comp_signal"),
    ("low_latency_combine", "handle", lambda _: (), "the handle is not one"),
    ("low_latency_combine", "topk_weights", lambda weights: weights.half(), "topk_weights must be torch.float32"),
    ("low_latency_combine", "out", lambda _: torch.empty(3, device="meta"), "out is on meta"),
]


def good_arguments(rank, batch, name):
    buffer = rank.buffer()
    x, ids, weights = batch.inputs(rank.number, rank.device)
    if name == "dispatch":
        _, _, per_expert, mask, _ = buffer.get_dispatch_layout(ids, 16)
        layout = {"is_token_in_rank": mask, "num_tokens_per_expert": per_expert}
        return {"x": x, "topk_idx": ids, "topk_weights": weights, **layout}
    if name == "combine":
        rows, *_, handle, _ = dispatch(buffer, x, ids, weights, 16)
        return {"x": rows, "handle": handle}
    if name == "low_latency_dispatch":
        return {"x": x, "topk_idx": ids, "num_max_dispatch_tokens_per_rank": 8, "num_experts": 16}
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 8, 16, use_fp8=False)
    return {"x": rows, "topk_idx": ids, "topk_weights": weights, "handle": handle}


@pytest.mark.parametrize("case", range(len(CASES)), ids=[f"{name}-{key}" for name, key, _, _ in CASES])
def test_one_ranks_mistake_reaches_all(rank, case):
    name, key, spoil, message = CASES[case]
    batch, buffer = Batch(TOKENS), rank.buffer()
    arguments = good_arguments(rank, batch, name)
    if rank.number == 2:
        arguments[key] = spoil(arguments.get(key))
    with pytest.raises(shunter.RefusedError, match=message) as caught:
        getattr(buffer, name)(**arguments)
        rank.check()
    assert caught.value.cause in ("refused", "mismatch") and caught.value.step
    assert caught.value.ranks == (2,) and "rank 2" in str(caught.value)
    round_trip(buffer, batch, rank.device)
    low_latency_round_trip(buffer, batch, rank.device, cap=8)


def test_a_bad_id_in_a_normal_dispatch(rank):
    x, ids, weights = Batch(TOKENS).inputs(rank.number, rank.device)
    with pytest.raises(RuntimeError, match=r"rank 1 .* token 3, choice 2 has the id 16"):
        dispatch(rank.buffer(), x, bad_id(ids) if rank.number == 1 else ids, weights, 16)


def test_running_out_of_memory_after_the_count_keeps_its_type(rank):
    def fail(*arguments):
        raise torch.cuda.OutOfMemoryError("no room for the rows")

    batch = Batch(TOKENS)
    real = deep_ep._normal.Call._like
    expected = torch.cuda.OutOfMemoryError if rank.number == 3 else shunter.RefusedError
    with (
        mock.patch("deep_ep._normal.Call._like", fail if rank.number == 3 else real),
        pytest.raises(expected, match="no room for the rows"),
    ):
        dispatch(rank.buffer(), *batch.inputs(rank.number, rank.device), 16)
        rank.check()
    round_trip(rank.buffer(), batch, rank.device)


def test_a_handle_of_another_group(rank):
    batch = Batch(TOKENS)
    rows, *_, handle, _ = dispatch(rank.buffer(nodes=2), *batch.inputs(rank.number, rank.device), 16)
    with pytest.raises(shunter.RefusedError, match="belongs to another group"):
        rank.buffer().combine(rows, handle)


def test_a_bad_setting_on_one_rank_fails_set_up_on_all(rank):
    with (
        variables(SHUNTER_TIMEOUT="soon" if rank.number == 1 else "30"),
        pytest.raises(RuntimeError, match=r"rank 1 .* SHUNTER_TIMEOUT"),
    ):
        deep_ep.Buffer(rank.group, 1 << 20)


def test_a_rank_that_never_calls_is_named(capfd):
    first, second = local_buffers(2, SHUNTER_TIMEOUT="2")
    messages = set()
    # The last to get the error is the late rank itself.
    for buffer in (first, first, second):
        with pytest.raises(shunter.BrokenError, match=r"rank 1 .* did not arrive") as caught:
            dispatch(buffer, *Batch((4, 4)).inputs(buffer.rank, "cpu"), 16)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.cause, error.ranks, error.round, error.step) == ("absent", (1,), 0, "plan")
        messages.add(str(error))
    assert len(messages) == 1
    assert len(re.findall(r"rank 1 \S+ is late", capfd.readouterr().err)) == 1


def test_keywords_are_refused_by_name():
    with pytest.raises(RuntimeError, match="colour"):
        deep_ep.Buffer(None, colour=True)


@pytest.mark.parametrize(("given", "value"), [({}, "0"), ({"allow_mnnvl": True}, "2"), ({"use_fabric": True}, "1")])
def test_a_buffer_uses_nvlink_between_hosts_only_if_it_is_allowed(given, value):
    with mock.patch("shunter._group.join", side_effect=InterruptedError) as join, pytest.raises(InterruptedError):
        deep_ep.Buffer(mock.Mock(size=lambda: 2), 1 << 20, **given)
    assert join.call_args.kwargs["NCCL_MNNVL_ENABLE"] == value


def test_a_destroyed_buffer_says_so():
    (buffer,) = local_buffers(1)
    x, ids, _ = Batch((4,)).inputs(0, "cpu")
    hook = buffer.low_latency_dispatch(x, ids, 4, 16, return_recv_hook=True)[-1]
    view = buffer.get_local_buffer_tensor(BF16, torch.Size((2, 3)), offset=64)
    buffer.destroy()
    assert view.fill_(1).sum() == 6
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.low_latency_dispatch(x, ids, 4, 16)
    with pytest.raises(RuntimeError, match="closed"):
        hook()


def bad_id_on_rank_1(rank, batch):
    x, ids, weights = batch.inputs(rank.number, rank.device)
    return x, bad_id(ids) if rank.number == 1 else ids, weights


def start_three(rank, api):
    """Starts three dispatches, of which the first is refused, and returns the functions that wait for their counts."""
    batch = Batch(TOKENS)
    sound = batch.inputs(rank.number, rank.device)
    for x, ids, weights in (bad_id_on_rank_1(rank, batch), sound, sound):
        if api == "hook":
            _, counts, *_, hook = rank.buffer().low_latency_dispatch(x, ids, 8, 16, return_recv_hook=True)
            yield lambda hook=hook, counts=counts: hook() or counts
        else:
            options = {"do_cpu_sync": False, "async_with_compute_stream": True, "defer_epilogue": True}
            event = rank.unified(1, deep_ep.EPBuffer).dispatch(x, ids, weights, None, 16, **options)
            yield lambda event=event: event.wait()[3].num_unaligned_recv_tokens_per_expert


@pytest.mark.parametrize("api", ["hook", "event"])
def test_a_refused_call_raises_at_each_wait_and_no_other_call_does(rank, api):
    if rank.device.type == "cpu":
        refused, *sound = start_three(rank, api)
    else:
        # A GPU's refusal goes to whichever call finds it, which the first call's own wait is here.
        waits = start_three(rank, api)
        refused = next(waits)
        with contextlib.suppress(shunter.RefusedError):
            refused()
            rank.check()
        rank.settle()
        sound = list(waits)
    for wait in reversed(sound):
        same(wait(), Batch(TOKENS).counts(rank.number))
        if rank.device.type == "cpu" or api == "hook":
            with pytest.raises(shunter.RefusedError, match=r"rank 1 .* has the id 16"):
                refused()


def test_a_wait_that_raises_for_another_call_keeps_its_results():
    event = deep_ep.Buffer.capture()
    event.register_hook_after_wait(mock.Mock(side_effect=[shunter.RefusedError("an earlier call"), "results"]))
    with pytest.raises(shunter.RefusedError):
        event.current_stream_wait()
    assert event.current_stream_wait() == "results"


@pytest.mark.parametrize("api", ["normal", "low latency"])
def test_handles_of_different_buffers_from_the_same_round(rank, api):
    buffers, me = [deep_ep.Buffer(rank.group, 4 << 20) for _ in range(2)], rank.number
    inputs = [Batch(TOKENS, seed=seed).inputs(me, rank.device) for seed in range(2)]
    if api == "normal":
        sent = [dispatch(b, *given, 16, num_worst_tokens=32) for b, given in zip(buffers, inputs, strict=True)]
        combine = functools.partial(buffers[0].combine, sent[me == 2][0], sent[me == 2][4])
    else:
        sent = [
            b.low_latency_dispatch(x, ids, 8, 16, use_fp8=False) for b, (x, ids, _) in zip(buffers, inputs, strict=True)
        ]
        combine = functools.partial(
            buffers[0].low_latency_combine, sent[me == 2][0], *inputs[me == 2][1:], sent[me == 2][2]
        )
    with pytest.raises(shunter.RefusedError, match="handle that group"):
        combine()
        rank.settle()
        buffers[0].runtime.check()


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ({}, 300),
        ({"gpu": 100}, 100),
        ({"gpu": 7.5}, 7.5),
        ({"cpu": 20}, 20),
        ({"cpu": 20, "gpu": 9}, 20),
        ({"gpu": 900}, 900),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [deep_ep.ElasticBuffer, deep_ep.EPBuffer])
def test_the_second_apis_timeout_is_the_one_that_was_given(kind, given, seconds):
    with mock.patch("shunter._group.join", side_effect=InterruptedError) as join, pytest.raises(InterruptedError):
        kind(mock.Mock(), 1 << 20, **{f"num_{name}_timeout_secs": value for name, value in given.items()})
    assert float(join.call_args.kwargs["SHUNTER_TIMEOUT"]) == seconds


def test_vllms_timeout_ends_a_wait_of_the_second_api(rank):
    with variables(SHUNTER_DEVICE="cpu"):
        del os.environ["SHUNTER_TIMEOUT"]
        buffer = deep_ep.ElasticBuffer(rank.group, 4 << 20, num_gpu_timeout_secs=4)
    if rank.number != 3:
        with pytest.raises(shunter.BrokenError, match=r"rank 3 .* did not arrive"):
            buffer.barrier()
    torch.distributed.barrier()


def test_a_bad_argument_of_one_ranks_constructor_reaches_all(rank):
    size = -1 if rank.number == 1 else 1 << 20
    for kind in (deep_ep.Buffer, deep_ep.EPBuffer):
        with pytest.raises(shunter.ShunterError, match="bytes is -1") as caught:
            kind(rank.group, size)
        assert rank.number == 1 or caught.value.ranks == (1,)
