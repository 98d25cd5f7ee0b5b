"""Ranks for the tests of shunter.models, small models built from their configs, and the same models unsplit."""

import contextlib
import gc
import multiprocessing.forkserver
import os
import tempfile
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

transformers = pytest.importorskip("transformers", minversion="5.27")
from transformers.distributed import DistributedConfig  # noqa: E402

from shunter import models  # noqa: E402

transformers.logging.disable_progress_bar()
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": None,
}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": True, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 8},
    # Its checkpoint stacks the experts, and they are fewer than the ranks.
    "granitemoe": {"num_local_experts": 3, "attention_multiplier": 0.25},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
}
# A step takes this many sequences, however many ranks share them.
BATCH = 8
PRELOADED = ["shunter.models", "transformers.trainer", "trl.trainer.sft_trainer", "pytest"]
full = pytest.mark.tier("full")


def ways(*cases, more=()):
    """Runs a test for each number of ranks and way of loading.

    The quick tier takes those on two ranks, and the full tier the first on more.
    """
    first = next((case for case in cases if case[0] > 2), None)
    later = [pytest.mark.tier("full" if case == first else "long") for case in cases]
    marked = [pytest.param(*case, marks=[] if case[0] == 2 else mark) for case, mark in zip(cases, later, strict=True)]
    return pytest.mark.parametrize(("size", "way", *more), marked)


def _serve(number, size, device, store, pipe):
    # Otherwise each collection would go through all that the libraries have made.
    gc.freeze()
    # Trainer and Transformers take their places from these. All ranks use the first GPU, if any.
    places = {"RANK": number, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "LOCAL_RANK": 0}
    # NCCL lets ranks share a GPU if it takes them for separate hosts.
    nccl = {"NCCL_HOSTID": f"rank{number}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    ours = {"SHUNTER_DEVICE": device, "SHUNTER_HEAP": "32MB", "SHUNTER_RANKS_PER_NODE": 2, "SHUNTER_TIMEOUT": 90}
    unused = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    accelerator = mock.patch("torch._C._get_accelerator", lambda *_: torch.device(device))
    with ranks.variables(**places, **nccl, **ours, **unused), accelerator:
        ranks.serve(number, store, pipe, size, "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")


class Pool(ranks.Pool):
    """Forks its ranks from one process that has imported the libraries, which takes longer than most tests."""

    def __init__(self, size, device):
        super().__init__()
        self._size, self._device, self._runs = size, device, 0

    def run(self, function, device, arguments):
        # Each load leaves its process groups behind. Their threads poll, and after dozens of loads they fill two cores.
        if self._runs * self._size >= 48:
            self.stop(0)
        failure = super().run(function, device, arguments)
        self._runs += 1
        return failure

    def _start(self):
        self._runs = 0
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        # The libraries ask whether there is a GPU. If CUDA itself answered, a forked rank could not use it.
        with ranks.variables(PYTORCH_NVML_BASED_CUDA_CHECK=1):
            multiprocessing.forkserver.ensure_running()
        for number in range(self._size):
            ours, theirs = context.Pipe()
            arguments = number, self._size, self._device, f"{self._folder.name}/store", theirs
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)


_pools = {}


def pool_of(size, device):
    return _pools.setdefault((size, device), Pool(size, device))


@pytest.fixture(scope="module", autouse=True)
def stop_pools():
    yield
    while _pools:
        _pools.popitem()[1].stop(0)


@pytest.fixture
def size():
    return 2


@pytest.fixture
def rank(size, device):
    return pool_of(size, device), device


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, sizes in MODELS.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **SIZES | sizes))
        model.save_pretrained(root / name, max_shard_size="1GB" if name == "qwen3_moe" else "60KB")
    return root


def load(way, folder, kind=transformers.AutoModelForCausalLM, **options):
    """Splits a model over all ranks. The ways that end in "x2" have two expert groups side by side."""
    gc.collect()
    model = _load(way, folder, kind, options)
    devices = {models.group_of(model).device.type, *(value.device.type for value in model.parameters())}
    assert devices == {os.environ["SHUNTER_DEVICE"]}
    return model


def _load(way, folder, kind, options):
    size, me = dist.get_world_size(), dist.get_rank()
    if way in ("fsdp", "fsdp x2", "tp"):
        tp, ep = 2 if way == "tp" else 1, size // 2 if way == "fsdp x2" else size
        config = DistributedConfig(fsdp_size=size // tp, tp_size=tp, ep_size=ep, ep_implementation="shunter")
        return kind.from_pretrained(folder, distributed_config=config, **options)
    if way.endswith("x2"):
        options["group"] = [dist.new_group([0, 1]), dist.new_group([2, 3])][me // 2]
        options["data_parallel"] = [dist.new_group([0, 2]), dist.new_group([1, 3])][me % 2]
    return models.load(folder, **({"replicas": 3} if way.startswith("replicas") else {}) | options)


def unsplit(rank, folder, kind=transformers.AutoModelForCausalLM, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.to(rank.device)


def texts(rank, seed=0):
    """Returns a step's sequences. A token tells the next, so there is something to learn."""
    firsts = torch.randint(64, (BATCH, 1), generator=torch.Generator().manual_seed(seed))
    return ((firsts + 5 * torch.arange(12)) % 64).to(rank.device)


def share(rank, batch, way=""):
    ranks_per_batch = 2 if way == "tp" else 1
    return batch.chunk(rank.size // ranks_per_batch)[rank.number // ranks_per_batch]


def whole(tensor):
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor


def close(got, want, error=1e-3, name=""):
    """Asserts that the difference is at most that share of the whole's size."""
    got, want = whole(got).detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape, (name, got.shape, want.shape)
    assert (got - want).norm() <= error * want.norm() + 1e-7, f"{name} is off by {(got - want).norm() / want.norm():.2}"


def same_weights(model, reference, error=1e-3):
    ours, theirs = model.state_dict(), reference.state_dict()
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        close(value, theirs[name], error, name)


def same_gradients(model, reference, error=1e-3):
    """Takes the model's gradients through its state dict, which puts the experts in order."""
    ours, theirs = dict(model.named_parameters()), dict(reference.named_parameters())
    assert ours.keys() == theirs.keys()
    with torch.no_grad():
        for parameter in (*ours.values(), *theirs.values()):
            parameter.zero_() if parameter.grad is None else parameter.copy_(parameter.grad)
    state = model.state_dict()
    for name, value in theirs.items():
        close(state[name], value, error, name)


def step(rank, model, optimizer, seed, way=None, pieces=1, scaler=None):
    """Trains for a step, and returns the mean loss. Without a way, the model is unsplit."""
    batch, total = texts(rank, seed), torch.zeros((), device=rank.device)
    for piece in (batch if way is None else share(rank, batch, way)).chunk(pieces):
        with torch.autocast(rank.device.type, torch.float16) if scaler else contextlib.nullcontext():
            loss = model(input_ids=piece, labels=piece, use_cache=False).loss / pieces
        (scaler.scale(loss) if scaler else loss).backward()
        total += loss.detach()
    if scaler:
        scaler.unscale_(optimizer)
    if way is None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    else:
        models.average_gradients(model, max_norm=0.5)
        dist.all_reduce(total.div_(rank.size))
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
    optimizer.zero_grad()
    return total.item()


def adam(model, **options):
    # The larger epsilon keeps rounding errors in tiny gradients from becoming whole steps.
    return torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], lr=0.01, eps=1e-4, **options)


def everyone(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
