"""The order of streams, on a model of a GPU: each stream knows the set of work that comes before its end."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from ranks import local_buffers, variables
from reference import Batch
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep
import shunter
from shunter import _device, _library
from shunter._abi import Arguments, Operation


class Stream:
    def __init__(self, number):
        self.cuda_stream, self.past = number, set()


class Event:
    def record(self, stream):
        self.past = set(stream.past)

    def wait(self, stream):
        stream.past |= self.past


class Model(_device.Device):
    """Runs on the CPU, and records what a GPU's streams and allocator would do."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.streams, self.ran, self.recorded, self.made_on, self.events = [], {}, set(), {}, 0
        self.current, self.calls = self.new_stream(), []
        self.raw_stream = lambda: self.current.cuda_stream

    def allocator(self):
        return self._allocate

    def _allocate(self, shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        self.made_on[tensor.data_ptr()] = self.current
        return tensor

    def current_stream(self):
        return self.current

    def new_stream(self):
        self.streams.append(Stream(len(self.streams)))
        return self.streams[-1]

    def new_event(self):
        self.events += 1
        return Event()

    @contextlib.contextmanager
    def switch(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def record_stream(self, tensor, stream):
        self.recorded.add((tensor.data_ptr(), stream))

    def record_current(self):
        event = Event()
        event.record(self.current)
        return event

    def note(self, operation, number):
        stream = self.streams[number]
        self.ran[operation] = stream, set(stream.past)
        stream.past.add(operation)


@pytest.fixture
def gpu(monkeypatch):
    model, call, empty = Model(), _library.call, torch.empty

    def spy_on_call(arguments):
        operation = Operation(arguments.operation).name.lower()
        if operation != "measure":
            model.calls.append((operation, {name: getattr(arguments, name) for name, _ in Arguments._fields_}))
            model.note(operation, arguments.queue_stream)
        return call(arguments)

    def spy_on_empty(*arguments, **keywords):
        tensor = empty(*arguments, **keywords)
        model.made_on[tensor.data_ptr()] = model.current
        return tensor

    monkeypatch.setattr(_device, "open_device", lambda where: model)
    monkeypatch.setattr(_device, "record_current", model.record_current)
    monkeypatch.setattr(_library, "call", spy_on_call)
    monkeypatch.setattr(_library, "call_and_wait", spy_on_call)
    monkeypatch.setattr(torch, "empty", spy_on_empty)
    (model.buffer,) = local_buffers(1)
    model.comm = model.buffer._groups.first.streams.comm
    return model


@pytest.mark.parametrize("operation", ["layout", "dispatch", "combine"])
@pytest.mark.parametrize(("previous", "asynchronous", "on_comm"), list(itertools.product([False, True], repeat=3)))
def test_normal_calls(gpu, operation, previous, asynchronous, on_comm):
    buffer, caller = gpu.buffer, gpu.current
    x, ids, weights = Batch((8,)).inputs(0, "cpu")
    _, _, per_expert, mask, _ = buffer.get_dispatch_layout(ids, 16)
    fresh = x, None, None, None, mask, per_expert, ids, weights
    rows, *_, handle, _ = buffer.dispatch(*fresh)
    caller.past, gpu.comm.past = {"before"}, set()
    options = {"async_finish": asynchronous, "allocate_on_comm_stream": on_comm}
    if previous:
        options["previous_event"] = buffer.capture()
    caller.past.add("after")

    if operation == "layout":
        inputs, (first, _, *outputs, event) = [ids], buffer.get_dispatch_layout(ids, 16, **options)
    elif operation == "dispatch":
        inputs, (first, *outputs, _, made, event) = [x, ids, weights], buffer.dispatch(*fresh, **options)
        outputs += made[:3]
    else:
        inputs, outputs, (first, _, event) = [rows, *handle[1:3]], [], buffer.combine(rows, handle, **options)
    outputs.append(first)

    stream, past = gpu.ran[operation]
    assert stream is gpu.comm and gpu.current is caller
    assert past - {"count"} == ({"before"} if previous else {"before", "after"})
    assert (operation in caller.past, event.event is None) == (not asynchronous, not asynchronous)
    assert {gpu.made_on[tensor.data_ptr()] for tensor in outputs} == {gpu.comm if on_comm else caller}
    for tensor in inputs + outputs:
        # A tensor needs no record for the stream on which it was made.
        needs_record = asynchronous and not (on_comm and any(tensor is output for output in outputs))
        assert ((tensor.data_ptr(), gpu.comm) in gpu.recorded) == needs_record
        assert ((tensor.data_ptr(), caller) in gpu.recorded) == on_comm
    with gpu.switch(gpu.new_stream()):
        with event:
            assert not gpu.current.past
        assert (operation in gpu.current.past) == asynchronous


def test_outputs_that_pytorch_fills_are_made_on_the_comm_stream(gpu, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    *_, mask, _ = gpu.buffer.get_dispatch_layout(Batch((8,)).ids[0], 16)
    assert gpu.made_on[mask.data_ptr()] is gpu.comm and (mask.data_ptr(), gpu.current) in gpu.recorded


def test_a_failed_asynchronous_call_leaves_nothing_running_behind_the_caller(gpu):
    x, ids, weights = Batch((8,)).inputs(0, "cpu")
    ids[0, 0] = 99
    _, _, per_expert, mask, _ = gpu.buffer.get_dispatch_layout(ids, 16)
    with pytest.raises(RuntimeError, match="id 99"):
        gpu.buffer.dispatch(x, None, None, None, mask, per_expert, ids, weights, async_finish=True)
    with pytest.raises(RuntimeError, match="id 99"):
        gpu.buffer.low_latency_dispatch(x, ids, 8, 16, async_finish=True)
    assert {"count", "dispatch"} <= gpu.current.past


def test_low_latency_calls_and_hooks_stay_on_the_calls_stream_without_events(gpu):
    x, ids, weights = Batch((8,)).inputs(0, "cpu")
    first, second = gpu.current, gpu.new_stream()
    rows, _, handle, _, hook = gpu.buffer.low_latency_dispatch(x, ids, 8, 16, use_fp8=False, return_recv_hook=True)
    with gpu.switch(second):
        hook()
    gpu.buffer.low_latency_combine(rows, ids, weights, handle)
    assert [stream for stream, _ in gpu.ran.values()] == [first] * 3
    assert gpu.events == 0 and not gpu.recorded
    with gpu.switch(second):
        gpu.buffer.low_latency_combine(rows, ids, weights, handle)
    assert gpu.ran["combine"][0] is second and [stream for _, stream in gpu.recorded] == [second]


def test_an_asynchronous_low_latency_call_follows_the_caller_and_holds_its_tensors(gpu):
    x, ids, _ = Batch((8,)).inputs(0, "cpu")
    gpu.current.past.add("before")
    (rows, scales), counts, _, event, _ = gpu.buffer.low_latency_dispatch(x, ids, 8, 16, async_finish=True)
    assert gpu.ran["dispatch"] == (gpu.comm, {"before"}) and "dispatch" not in gpu.current.past
    assert {id(tensor) for tensor in (x, ids, rows, scales, counts)} <= set(map(id, event.extra_tensors))
    event.current_stream_wait()
    assert "dispatch" in gpu.current.past


def test_a_buffer_that_is_dropped_during_a_capture_closes_later(gpu):
    number = gpu.buffer._groups.first.number
    gpu.is_capturing = lambda: True
    del gpu.buffer
    assert _library.control("info", Number=number)
    gpu.is_capturing = lambda: False
    local_buffers(1)
    with pytest.raises(RuntimeError, match="closed"):
        _library.control("info", Number=number)


def test_event_overlap():
    event, calls = deep_ep.Buffer.capture(), []
    event.register_hook_after_wait(lambda: calls.append(1))
    event.current_stream_wait()
    with event(release_handle=True):
        assert event.event is not None
    assert calls == [1] and event.event is None
    with pytest.raises(AssertionError, match="no event"):
        event.current_stream_wait()


def unified_buffer(gpu, **options):
    """Returns an EPBuffer of one rank on the model."""
    alone = mock.Mock(rank=lambda: 0, size=lambda: 1)
    with (
        mock.patch("deep_ep._unified.gather_through", lambda group: lambda mine: [mine]),
        variables(SHUNTER_DEVICE="cpu"),
    ):
        buffer = deep_ep.EPBuffer(alone, num_max_tokens_per_rank=8, hidden=256, **options)
    gpu.comm = buffer._groups.first.streams.comm
    return buffer


@pytest.fixture
def unified(gpu):
    return unified_buffer(gpu)


@pytest.fixture
def group(gpu):
    """Returns an ExpertGroup of one rank on the model."""
    alone = mock.Mock(torch.distributed.ProcessGroup, rank=lambda: 0, size=lambda: 1)
    with (
        mock.patch("shunter._native.gather_through", lambda group: lambda mine: [mine]),
        variables(SHUNTER_DEVICE="cpu"),
    ):
        return shunter.ExpertGroup(16, alone)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize(("expand", "sync"), list(itertools.product([False, True], repeat=2)))
def test_the_second_api_adds_nothing_to_the_engines_steps(gpu, unified, expand, sync):
    x, ids, weights = Batch((8,)).inputs(0, "cpu")
    with Operators() as operators:
        rows, _, weights, handle, _ = unified.dispatch(x, ids, weights, None, 16, do_expand=expand, do_cpu_sync=sync)
        out, _, _ = unified.combine(rows, handle, weights, x)
    assert operators.names <= {"empty", "empty_strided"}
    assert [operation for operation, _ in gpu.calls] == ["count"] * sync + ["dispatch", "combine"]
    given = dict(gpu.calls)
    addresses = [given[call][f"{call}_{side}_addr"] for call in ("dispatch", "combine") for side in ("in", "out")]
    assert addresses == [tensor.data_ptr() for tensor in (x, rows, rows, out)]
    assert gpu.events == 0 and {stream for stream, _ in gpu.ran.values()} == {gpu.current}


@pytest.mark.parametrize("deferred", [False, True])
def test_an_asynchronous_call_of_the_second_api(gpu, unified, deferred):
    x, ids, weights = Batch((8,)).inputs(0, "cpu")
    gpu.current.past.add("before")
    options = {"previous_event": unified.capture(), "async_with_compute_stream": True, "defer_epilogue": deferred}
    gpu.current.past.add("after")
    returned = unified.dispatch(x, ids, weights, None, 16, do_cpu_sync=False, **options)
    assert gpu.ran == {"dispatch": (gpu.comm, {"before"})} and "dispatch" not in gpu.current.past
    waited = (returned if deferred else returned[-1]).wait()
    *outputs, handle = waited if deferred else returned[:-1]
    assert gpu.current.past - {"before", "after"} == ({"dispatch", "receive"} if deferred else {"dispatch"})
    for tensor in (x, ids, weights):
        assert {(tensor.data_ptr(), gpu.comm), (tensor.data_ptr(), gpu.current)} <= gpu.recorded
    for tensor in (*outputs, handle.dst_buffer_slot_idx):
        assert gpu.made_on[tensor.data_ptr()] is gpu.comm and (tensor.data_ptr(), gpu.current) in gpu.recorded


@pytest.mark.parametrize("max_tokens", [None, 8])
def test_the_native_apis_asynchronous_calls(gpu, group, max_tokens):
    comm, inputs = group._group.streams.comm, Batch((8,)).inputs(0, "cpu")

    def start(operation, call, *arguments, **options):
        gpu.current.past.add(f"before {operation}")
        pending = call(*arguments, **options)
        stream, past = gpu.ran[operation]
        assert stream is comm and f"before {operation}" in past and operation not in gpu.current.past
        result = pending.wait()
        assert operation in gpu.current.past
        return result

    routed = start("dispatch", group.start_dispatch, *inputs, max_tokens=max_tokens)
    rows = routed.rows.clone()
    y = start("combine", group.start_combine, rows, routed)
    for tensor in (*inputs, routed.rows, routed.ends, *routed._saved[1:4], rows, y):
        assert (tensor.data_ptr(), comm) in gpu.recorded


def queues(gpu):
    """Returns each call since the last time, with its limit on SMs and whether it overlaps with the caller."""
    calls, gpu.calls = gpu.calls, []
    return [(name, call["queue_sms"], bool(call["queue_overlaps"])) for name, call in calls if name != "receive"]


def each(operations, sms, overlaps):
    return [(operation, sms, overlaps) for operation in operations.split()]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(("config", "sms"), [(None, 20), (deep_ep.Config(6), 6)])
def test_a_normal_call_gives_its_configs_limit_on_sms(gpu, asynchronous, config, sms):
    x, ids, weights = Batch((8,)).inputs(0, "cpu")
    _, _, per_expert, mask, _ = gpu.buffer.get_dispatch_layout(ids, 16, async_finish=asynchronous)
    assert queues(gpu) == each("layout", 0, asynchronous)
    options = {"config": config, "async_finish": asynchronous}
    rows, *_, handle, _ = gpu.buffer.dispatch(x, None, None, None, mask, per_expert, ids, weights, **options)
    gpu.buffer.dispatch(x, handle, **options)
    gpu.buffer.combine(rows, handle, **options)
    assert queues(gpu) == each("count dispatch dispatch combine", sms, asynchronous)


@pytest.mark.parametrize("options", [{}, {"async_finish": True}, {"return_recv_hook": True}])
def test_a_low_latency_call_has_no_limit_on_sms(gpu, options):
    x, ids, weights = Batch((8,)).inputs(0, "cpu")
    rows, _, handle, _, hook = gpu.buffer.low_latency_dispatch(x, ids, 8, 16, use_fp8=False, **options)
    if hook:
        hook()
    gpu.buffer.low_latency_combine(rows, ids, weights, handle, **options)
    assert queues(gpu) == each("dispatch combine", 0, "async_finish" in options)


@pytest.mark.parametrize("sms", [0, 12])
@pytest.mark.parametrize(("prefer", "asynchronous"), list(itertools.product([False, True], repeat=2)))
def test_the_second_api_limits_sms_only_if_asked(gpu, sms, prefer, asynchronous):
    buffer, (x, ids, weights) = unified_buffer(gpu, prefer_overlap_with_compute=prefer), Batch((8,)).inputs(0, "cpu")
    options = {"async_with_compute_stream": asynchronous}
    rows, _, _, handle, _ = buffer.dispatch(x, ids, weights, None, 16, num_sms=sms, **options)
    buffer.combine(rows, handle, **options)
    assert queues(gpu) == each("count dispatch combine", sms, prefer or asynchronous)
    buffer.combine(rows, handle, num_sms=4, **options)
    assert queues(gpu) == each("combine", 4, prefer or asynchronous)


@pytest.mark.parametrize("sms", [{}, {"num_sms_dispatch_api": 12, "num_sms_combine_api": 6}], ids=["free", "limited"])
def test_hybrid_calls_limit_sms_only_if_asked_and_wait_only_to_count(gpu, sms):
    alone, (x, ids, _) = mock.Mock(rank=lambda: 0, size=lambda: 1), Batch((8,)).inputs(0, "cpu")
    with (
        mock.patch("deep_ep.hybrid_ep_buffer.gather_through", lambda group: lambda mine: [mine]),
        variables(SHUNTER_DEVICE="cpu"),
    ):
        buffer = deep_ep.HybridEPBuffer(alone, 256, 8, 16, **sms)
    sends, sums = sms.values() or (0, 0)
    for options, first in (({}, "count dispatch"), ({"non_blocking": True, "num_permuted_tokens": 9}, "dispatch")):
        rows, *_, handle = buffer.dispatch_with_permute(hidden=x, topk_idx=ids, num_of_experts=16, **options)
        buffer.dispatch_with_permute(hidden=x, handle=handle)
        buffer.combine_with_unpermute(hidden=rows, handle=handle)
        moves = each(f"{first} dispatch", sends, False) + each("combine", sums, False)
        assert queues(gpu) == each("read_map", 0, False) + moves
    assert gpu.events == 0 and {stream for stream, _ in gpu.ran.values()} == {gpu.current}


def test_only_started_native_calls_overlap_and_none_limits_sms(gpu, group):
    x, ids, weights = Batch((8,)).inputs(0, "cpu")
    routed = group.dispatch(x.requires_grad_(), ids, weights)
    group.combine(routed.rows, routed).sum().backward()
    assert queues(gpu) == each("count dispatch combine dispatch combine", 0, False)
    routed = group.start_dispatch(x, ids, weights).wait()
    group.start_combine(routed.rows, routed).wait().sum().backward()
    assert queues(gpu) == each("count dispatch combine dispatch combine", 0, True)


@pytest.mark.gpu_only
def test_a_switch_on_a_real_gpu_ends_on_the_stream_that_it_found(device):
    gpu = _device.open_device(torch.device(device, torch.cuda.current_device()))
    outer, inner, first = gpu.new_stream(), gpu.new_stream(), gpu.current_stream()
    with gpu.switch(outer):
        with pytest.raises(KeyError), gpu.switch(inner):
            assert gpu.current_stream() == inner and gpu.raw_stream() == inner.cuda_stream
            raise KeyError
        assert gpu.current_stream() == outer
    assert gpu.current_stream() == first
