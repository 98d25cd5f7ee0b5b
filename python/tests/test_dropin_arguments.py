"""One rank passes another value, for each argument of each collective call of DeepEP's APIs.

The call must be right on all ranks or refused on all, and the next call must be right. The arguments come from the
signatures, so a new one fails here until it has a typical value.
"""

import functools
import inspect
import random

import pytest
import reference
import reference_v2
import torch
import torch.distributed as dist
from ranks import full, variables
from reference import BF16, Batch, cast, same

from deep_ep import Buffer, Config, ElasticBuffer, EPBuffer
from shunter import RefusedError

TOKENS, CAP, EXPERTS, HIDDEN = (6, 9, 8, 5), 16, 16, 128
OTHER_TYPES = {BF16: torch.float16, torch.float32: torch.int32, torch.int64: torch.int32, torch.int32: torch.float32}


def changes(value):
    """Returns values to pass in place of a typical one: some as good, some that mean something else, some unusable."""
    if isinstance(value, Several):
        return [*value, *changes(value[0])]
    if isinstance(value, bool):
        return [True, False]
    if isinstance(value, int):
        return [value, value + 1, 2 * value, 0, -1, None, "junk"]
    if not isinstance(value, torch.Tensor):
        return [value, None, "junk"]
    strided = torch.stack([value, value], dim=-1)[..., 0]
    retyped = value.to(OTHER_TYPES.get(value.dtype, torch.uint8))
    return [value.clone(), strided, retyped, value[1:], value[..., 1:].contiguous(), value.to("meta"), None, "junk"]


class Several(list):
    """Values for one argument, of which the first is typical."""


def parameters(function):
    found = inspect.signature(function).parameters.items()
    return {name: parameter for name, parameter in found if name not in ("self", "group")}


def with_change(arguments, parameter, value):
    return {**arguments, "unheard_of" if parameter.kind is parameter.VAR_KEYWORD else parameter.name: value}


def completed(returned):
    """Waits for a call that has returned, and gives its results without the event and the hook."""
    if not isinstance(returned, tuple):
        return returned and returned.wait()
    place = next(place for place, item in enumerate(returned) if hasattr(item, "current_stream_wait"))
    with returned[place]:
        for hook in filter(None, returned[place + 1 :]):
            hook()
    return returned[:place]


@functools.cache
def buffers(rank, device, kind, nodes):
    """Returns the buffer to call, and another of the same ranks."""
    with variables(SHUNTER_RANKS_PER_NODE=rank.size // nodes, SHUNTER_DEVICE=device.type):
        options = {} if kind is Buffer else {"num_max_tokens_per_rank": CAP}
        return [kind(rank.group, 8 << 20, **options) for _ in range(2)]


class Call:
    """A sound call: its arguments, typical values for all that it could have, and the check of its results."""

    def __init__(self, rank, kind, nodes, seed):
        self.me, self.device, self.nodes = rank.number, rank.device, nodes
        self.buffer, self.twin = buffers(rank, rank.device, kind, nodes)
        self.batch, self.other_batch = (Batch(TOKENS, HIDDEN, seed=seed + offset) for offset in (0, 1000))
        self.x, self.ids, self.weights = self.batch.inputs(self.me, self.device)
        self.fp8 = list(zip(*(cast(x, True) for x in self.batch.x), strict=True))
        self.arguments = {}
        flags = """async_finish allocate_on_comm_stream async_with_compute_stream defer_epilogue return_recv_hook
            do_handle_copy do_cpu_sync do_expand do_zero_padding use_tma_aligned_col_major_sf use_fp8 round_scale
            use_ue8m0 use_logfmt zero_copy use_comm_stream wait_comm_stream with_cpu_sync sequential others"""
        self.typical = dict.fromkeys(flags.split(), True) | {
            "x": self.x,
            "topk_idx": self.ids,
            "topk_weights": self.weights,
            "bias": self.x * 3,
            "num_experts": EXPERTS,
            "hidden": HIDDEN,
            "expert_alignment": 4,
            "num_sms": 4,
            "num_qps": 1,
            **dict.fromkeys(("num_max_tokens_per_rank", "num_max_dispatch_tokens_per_rank"), CAP),
            **dict.fromkeys(("previous_event", "previous_event_before_epilogue"), kind.capture()),
            **dict.fromkeys(("dispatch_wait_recv_cost_stats", "combine_wait_recv_cost_stats"), self.zeros(torch.int64)),
            "cumulative_local_expert_recv_stats": self.zeros(torch.int32),
            "config": Config(4),
        }

    def zeros(self, dtype):
        return torch.zeros(4, dtype=dtype, device=self.device)

    def handles(self, dispatch):
        """Returns the results of a dispatch, and offers the handles of another one and of another buffer's."""
        results = dispatch(self.buffer, self.batch)
        others = [dispatch(buffer, self.other_batch) for buffer in (self.buffer, self.twin)]
        self.typical["handle"] = Several(found[-1] for found in (results, *others))
        return results

    def use_fp8(self):
        rows, scales = (parts[self.me].to(self.device) for parts in self.fp8)
        wrong = (rows, scales.view(torch.int32)), (rows.view(torch.float8_e5m2), scales), rows, (rows, scales[1:])
        self.arguments["x"] = rows, scales
        self.typical["x"] = Several([(rows, scales), *wrong, (rows, scales.repeat(1, 2))])

    def sent(self, received):
        """Pairs each part of the rows that have arrived with what all ranks have sent."""
        return zip(received, self.fp8, strict=True) if isinstance(received, tuple) else [(received, self.batch.x)]

    def biases(self, given):
        return [] if given.get("bias") is None else [given["bias"].cpu()]

    def check(self, results, given):
        assert results is None


class NormalDispatch(Call):
    def prepare(self, mode):
        self.mode = mode
        if mode == "mask":
            # The ids do not lead to rank 0, so they travel among the scales.
            for batch in (self.batch, self.other_batch):
                for mask in batch.masks:
                    mask[:, 0] = True
        *self.results, handle = self.handles(lambda buffer, batch: completed(buffer.dispatch(**self.fresh(batch))))
        self.arguments = {"x": self.x, "handle": handle} if mode == "cached" else self.fresh(self.batch)
        counts = dict.fromkeys(("num_tokens_per_rank", "num_tokens_per_rdma_rank"), self.zeros(torch.int32))
        self.typical |= {**self.fresh(self.batch), **counts, "num_worst_tokens": 64}
        if mode in ("mask", "cached"):
            self.use_fp8()

    def fresh(self, batch):
        given = *batch.inputs(self.me, self.device), batch.masks[self.me], batch.per_expert(self.me)
        names = "x", "topk_idx", "topk_weights", "is_token_in_rank", "num_tokens_per_expert"
        room = {"num_worst_tokens": 64} if self.mode == "worst" else {}
        return {name: value.to(self.device) for name, value in zip(names, given, strict=True)} | room

    def check(self, results, given):
        received, ids, weights, counts, _ = results
        _, want_ids, want_weights = self.batch.dispatched(self.me)
        used, align = len(want_ids), given.get("expert_alignment", 1)
        for got, parts in self.sent(received):
            same(got[:used], self.batch.arriving(parts, self.me))
        if self.mode != "cached":
            same(ids[:used], want_ids)
            same(weights[:used], want_weights)
            aligned = [-(-count // align) * align for count in self.batch.counts(self.me).tolist()]
            assert counts == ([] if self.mode == "worst" else aligned)


class NormalCombine(NormalDispatch):
    def prepare(self, mode):
        super().prepare(mode)
        rows, _, weights, _ = self.results
        self.arguments = {"x": rows * (self.me + 1), "handle": self.typical["handle"][0], "topk_weights": weights}
        self.typical |= {"x": self.arguments["x"], "topk_weights": weights}

    def check(self, results, given):
        x, ids, weights = self.batch.inputs(self.me, "cpu")
        same(results[0], self.batch.combined(self.me, lambda other: x * (other + 1), self.biases(given)))
        same(results[1], torch.where(ids >= 0, weights, 0))


class LowLatencyDispatch(Call):
    def prepare(self, mode):
        self.arguments = self.fresh(self.batch) | {"use_fp8": mode == "fp8", "round_scale": True}

    def fresh(self, batch):
        x, ids, _ = batch.inputs(self.me, self.device)
        return {"x": x, "topk_idx": ids, "num_max_dispatch_tokens_per_rank": CAP, "num_experts": EXPERTS}

    def check(self, results, given):
        received, counts, _ = results
        same(counts, self.batch.counts(self.me))
        for got, parts in self.sent(received):
            for local, count in enumerate(counts.tolist()):
                choosers = self.batch.choosers(4 * self.me + local)
                want = torch.cat([part.float()[tokens] for part, tokens in zip(parts, choosers, strict=True)])
                same(got[local, :count], want.to(parts[0].dtype))


class Fp4Dispatch(LowLatencyDispatch):
    def prepare(self, mode):
        data = [x.view(torch.uint8) for x in self.batch.x]
        self.parts = [x[:, : HIDDEN // 2] for x in data], [x[:, -HIDDEN // 16 :] for x in data]
        self.token_scales = [x[:, 0].float() for x in self.batch.x]
        x, scales, token_scales = (p[self.me].contiguous().to(self.device) for p in (*self.parts, self.token_scales))
        self.typical |= {"x": x, "x_scales": scales, "per_token_scale": token_scales, "swizzle_scales": True}
        self.arguments = self.fresh(self.batch) | {"x": x, "x_scales": scales}
        if mode == "token scales":
            self.arguments["per_token_scale"] = token_scales

    def check(self, results, given):
        (rows, scales, row_scales), counts, _ = results
        same(counts, self.batch.counts(self.me))
        if given.get("swizzle_scales"):
            scales = scales.permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3)
        pairs = [*zip((rows, scales), self.parts, strict=True)]
        if given.get("per_token_scale") is not None:
            pairs.append((row_scales, self.token_scales))
        for got, parts in pairs:
            for local, count in enumerate(counts.tolist()):
                choosers = self.batch.choosers(4 * self.me + local)
                same(got[local, :count], torch.cat([p[tokens] for p, tokens in zip(parts, choosers, strict=True)]))


class LowLatencyCombine(LowLatencyDispatch):
    def prepare(self, mode):
        def dispatch(buffer, batch):
            return completed(buffer.low_latency_dispatch(**self.fresh(batch), use_fp8=False))

        rows, _, handle = self.handles(dispatch)
        rows = self.batch.run_experts(self.me, rows)
        self.buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)
        self.arguments = {"x": rows, "topk_idx": self.ids, "topk_weights": self.weights, "handle": handle}
        self.arguments["return_recv_hook"] = mode == "hook"
        ids = Several([self.ids, self.ids.roll(1, 1), self.ids.where(self.ids % 2 == 0, -1), self.ids.abs()])
        self.typical |= {"x": rows, "topk_idx": ids, "out": torch.empty_like(self.x)}

    def check(self, results, given):
        same(results[0], self.batch.weighted(self.me, 4 // self.nodes, later=given["topk_idx"]))


class Dispatch(Call):
    def prepare(self, mode):
        self.expand, self.sync = "expand" in mode, "sync" in mode
        *self.results, handle = self.handles(lambda buffer, batch: completed(buffer.dispatch(**self.fresh(batch))))
        self.want = reference_v2.Arrivals(self.batch, self.me, CAP, self.expand)
        self.arguments = self.fresh(self.batch)
        if "cached" in mode:
            self.arguments = {"handle": handle, "topk_weights": self.weights, "do_expand": self.expand}
            self.use_fp8()

    def fresh(self, batch):
        given = dict(zip(("x", "topk_idx", "topk_weights"), batch.inputs(self.me, self.device), strict=True))
        return given | {"num_experts": EXPERTS, "do_expand": self.expand, "do_cpu_sync": self.sync}

    def check(self, results, given):
        received, ids, weights, handle = results
        for got, parts in self.sent(received):
            self.want.check_rows(got, parts)
        self.want.check_choices(ids, weights)
        self.want.check_handle(handle, 4 // self.nodes)


class Combine(Dispatch):
    def prepare(self, mode):
        super().prepare(mode)
        rows, _, weights = self.results
        self.arguments = {"x": self.want.run_experts(rows), "topk_weights": weights}
        self.typical |= self.arguments
        self.arguments["handle"] = self.typical["handle"][0]
        if "deferred" in mode:
            self.arguments |= {"async_with_compute_stream": True, "defer_epilogue": True}

    def check(self, results, given):
        same(results[0], self.want.combined(self.biases(given), node=2 if self.nodes == 2 else None))
        same(results[1], self.want.returned_weights())


class WithoutResults(Call):
    def prepare(self, mode):
        if mode == "clean":
            self.arguments = {"num_max_dispatch_tokens_per_rank": CAP, "hidden": HIDDEN, "num_experts": EXPERTS}


CALLS = {
    (Buffer, "dispatch"): (NormalDispatch, "ids", "mask", "worst", "cached"),
    (Buffer, "internode_dispatch"): (NormalDispatch, "ids"),
    (Buffer, "combine"): (NormalCombine, "ids", "mask", "worst"),
    (Buffer, "internode_combine"): (NormalCombine, "mask"),
    (Buffer, "low_latency_dispatch"): (LowLatencyDispatch, "bf16", "fp8"),
    (Buffer, "low_latency_combine"): (LowLatencyCombine, "plain", "hook"),
    (Buffer, "clean_low_latency_buffer"): (WithoutResults, "clean"),
    (ElasticBuffer, "dispatch"): (Dispatch, "sync", "expand", "cached"),
    (ElasticBuffer, "combine"): (Combine, "plain", "expand sync"),
    (ElasticBuffer, "barrier"): (WithoutResults, "barrier"),
    (EPBuffer, "dispatch"): (Dispatch, "plain", "expand sync", "cached expand sync"),
    (EPBuffer, "combine"): (Combine, "sync", "expand deferred"),
    (EPBuffer, "barrier"): (WithoutResults, "barrier"),
    (Buffer, "low_latency_dispatch_fp4"): (Fp4Dispatch, "token scales", "plain"),
}
CASES = [(kind, name, mode) for (kind, name), (_, *modes) in CALLS.items() for mode in modes]


def test_no_collective_call_is_left_out():
    local = "get_", "set_num_sms", "low_latency_query_mask_buffer", "low_latency_update_mask_buffer"
    for kind in (Buffer, ElasticBuffer, EPBuffer):
        for name in dir(kind):
            method = getattr(kind, name, None)
            if inspect.isfunction(method) and parameters(method) and not name.startswith(("_", *local)):
                assert (kind, name) in CALLS


def assert_all_agree(outcomes):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, outcomes)
    for found in zip(*everyone, strict=True):
        assert len(set(found)) == 1, found


def case(seed):
    """The quick tier has one mode of each call. It leaves out the calls that only forward to another."""
    kind, name, mode = CASES[seed]
    quick = mode == CALLS[kind, name][1] and kind is not ElasticBuffer and not name.startswith("internode")
    return (pytest.param if quick else full)(seed, id=f"{kind.__name__}-{name}-{mode}")


@pytest.mark.parametrize("seed", [case(seed) for seed in range(len(CASES))])
def test_a_call_is_right_or_refused(rank, seed):
    kind, name, mode = CASES[seed]
    chance, outcomes = random.Random(seed), []
    call = CALLS[kind, name][0](rank, kind, 1 + seed % 2, seed)
    call.prepare(mode)
    method = getattr(call.buffer, name)

    def attempt(arguments):
        try:
            results = completed(method(**arguments))
            rank.settle()
            call.buffer.runtime.check()
        except RefusedError:
            rank.settle()
            return "refused"
        call.check(results, arguments)
        return "right"

    for parameter in parameters(method).values():
        for index, value in enumerate(changes(call.typical[parameter.name])):
            culprit = chance.randrange(rank.size)
            what = f"rank {culprit} passes value {index} for {parameter.name}"
            arguments = with_change(call.arguments, parameter, value) if rank.number == culprit else call.arguments
            try:
                outcomes.append((what, attempt(arguments)))
                # After a call that was right, the next of this loop shows that the buffer works.
                assert outcomes[-1][1] == "right" or attempt(call.arguments) == "right"
            except Exception as error:
                raise AssertionError(what) from error
    assert attempt(call.arguments) == "right"
    assert_all_agree(outcomes)


@pytest.mark.tier("full")
@pytest.mark.parametrize("kind", [Buffer, ElasticBuffer, EPBuffer])
def test_a_constructor_is_right_or_refused(rank, kind):
    flags = """low_latency_mode allow_nvlink_for_low_latency_mode allow_mnnvl use_fabric explicitly_destroy others
        enable_shrink use_fp8_dispatch deterministic allow_hybrid_mode allow_multiple_reduction
        prefer_overlap_with_compute"""
    numbers = {
        **dict.fromkeys(("num_nvl_bytes", "num_rdma_bytes", "num_bytes", "num_cpu_bytes"), 4 << 20),
        **dict.fromkeys(("num_qps_per_rank", "num_allocated_qps", "sl_idx", "lb_allocation_plan_or_num_bytes"), 2),
        **dict.fromkeys(("num_cpu_timeout_secs", "num_gpu_timeout_secs"), 60),
        "num_max_tokens_per_rank": CAP,
        "hidden": HIDDEN,
        "num_topk": 4,
        "comm": None,
    }
    sound = {} if kind is Buffer else {"num_max_tokens_per_rank": CAP, "hidden": HIDDEN}
    chance, batch, outcomes = random.Random(kind.__name__), Batch(TOKENS, HIDDEN), []

    def attempt(arguments):
        try:
            with variables(SHUNTER_RANKS_PER_NODE=2, SHUNTER_DEVICE=rank.device.type):
                buffer = kind(rank.group, **arguments)
        except (RuntimeError, TypeError):
            return "not made"
        try:
            if kind is Buffer:
                reference.round_trip(buffer, batch, rank.device)
            else:
                want = reference_v2.Arrivals(batch, rank.number, CAP)
                rows, _, _, handle, _ = buffer.dispatch(*batch.inputs(rank.number, rank.device), None, EXPERTS, CAP)
                out, _, _ = buffer.combine(want.run_experts(rows), handle)
                rank.settle()
                buffer.runtime.check()
                same(out, want.combined(node=2))
        except RefusedError:
            return "refused"
        return "right"

    for name, parameter in parameters(kind).items():
        value = parameter.default is not True if name in flags.split() else chance.choice(changes(numbers[name]))
        culprit = chance.randrange(rank.size)
        outcome = attempt(with_change(sound, parameter, value) if rank.number == culprit else sound)
        outcomes.append((f"rank {culprit} passes {value!r} for {name}", outcome))
    assert attempt(sound) == "right"
    assert_all_agree(outcomes)
