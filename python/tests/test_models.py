"""Expert-parallel Transformers models against the same models unsplit. All are small, and built from their configs."""

import contextlib
import io
import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

import layers
import numpy
import pytest
import torch
import torch.distributed as dist
from reference import BF16, same

import shunter

transformers = pytest.importorskip("transformers")
from shunter import _checkpoint, models  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples/python"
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
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": True, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "n_group": 2,
        "topk_group": 1,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    # Its checkpoint stacks the experts, and they are fewer than the ranks.
    "granitemoe": {"num_local_experts": 3, "attention_multiplier": 0.25},
}
family = pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
nodes = pytest.mark.parametrize("nodes", [1, 2], ids=["1x2", "2x2"])
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, sizes in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **{**SIZES, **sizes})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
        for key, value in model.state_dict().items():
            if "correction_bias" in key:
                value.normal_(std=0.1)
        model.save_pretrained(root / name, max_shard_size="1GB" if name == "qwen3_moe" else "30KB")
    return root


_pairs = []


def load(rank, nodes, folder, **options):
    """Splits a model over two nodes of two ranks, or over one; the other two ranks then do the same."""
    if not _pairs:
        _pairs.append(dist.new_subgroups(2)[0])
    with rank.settings(2):
        return models.load(folder, _pairs[0] if nodes == 1 else None, **options)


def unsplit(rank, folder, dtype=BF16):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.to(rank.device)


def texts(model, seed=0):
    """Returns a batch for each rank. A token tells the next, so there is something to learn."""
    group = models.group_of(model)
    firsts = torch.randint(64, (group.size, 8, 1), generator=torch.Generator().manual_seed(seed))
    return ((firsts + 5 * torch.arange(12)) % 64).to(group.device)


def expert_layers(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def pairs(split, whole, get=lambda parameter: parameter):
    """Yields something of each parameter of the split model, and the same of its part of the whole one."""
    theirs, blocks = dict(whole.named_parameters()), expert_layers(split)
    assert theirs.keys() == dict(split.named_parameters()).keys()
    for name, parameter in split.named_parameters():
        if block := blocks.get(name.rpartition(".")[0]):
            yield get(parameter)[: len(block.local_experts)], get(theirs[name])[list(block.local_experts)]
        else:
            yield get(parameter), get(theirs[name])


@contextlib.contextmanager
def choices_of(split, ranks=None):
    """Makes every top-k of a later model choose as the split model's did, since rounding may break a near tie."""
    made, topk = [], torch.topk

    def record(*arguments, **options):
        found = topk(*arguments, **options)
        made.append(found.indices.cpu())
        return found

    @contextlib.contextmanager
    def replay():
        everyone = [None] * models.group_of(split).size
        dist.all_gather_object(everyone, made, ranks)
        turns = iter(zip(*everyone, strict=True))

        def repeat(scores, *_, **__):
            indices = torch.cat(next(turns)).to(scores.device)
            return scores.gather(-1, indices), indices

        with mock.patch("torch.topk", repeat), mock.patch("torch.Tensor.topk", repeat):
            yield

    with mock.patch("torch.topk", record), mock.patch("torch.Tensor.topk", record):
        yield replay


def compare(rank, split, folder, ranks=None):
    """Asserts that the split model is about as near to the unsplit one in FP32 as the unsplit one in BF16 is."""
    me, batches = models.group_of(split).rank, texts(split)
    with choices_of(split, ranks) as replay:
        output = split(batches[me], labels=batches[me])
    output.loss.backward()
    norm = models.average_gradients(split)
    results = {}
    for dtype in torch.float32, BF16:
        whole = unsplit(rank, folder, dtype)
        with replay():
            theirs = whole(batches.flatten(0, 1), labels=batches.flatten(0, 1))
        theirs.loss.backward()
        gradients = [want for _, want in pairs(split, whole, lambda parameter: parameter.grad)]
        results[dtype] = [theirs.logits.chunk(len(batches))[me], *gradients]
    mine = [output.logits, *(got for got, _ in pairs(split, whole, lambda parameter: parameter.grad))]
    for got, exact, rounded in zip(mine, *results.values(), strict=True):
        assert (got - exact).norm() <= 2 * (rounded - exact).norm() + 2**-8 * exact.norm()
        layers.close(got, exact, rounds=32)
    layers.close(norm, torch.nn.utils.get_total_norm([parameter.grad.float() for parameter in whole.parameters()]))


@family
@nodes
def test_logits_and_gradients_match_the_unsplit_model(rank, folders, family, nodes):
    split = load(rank, nodes, folders / family)
    assert {len(block.down_proj) for block in expert_layers(split).values()} == {4 // nodes}
    compare(rank, split, folders / family, _pairs[0] if nodes == 1 else None)


@pytest.mark.parametrize(("family", "replicas"), [("qwen3_moe", 3), ("granitemoe", None)])
def test_replicas_and_empty_seats_change_nothing(rank, folders, family, replicas):
    compare(rank, load(rank, 2, folders / family, replicas=replicas), folders / family)


def train(rank, nodes, folder, between=None, **options):
    """Asserts that a split model follows the unsplit one's loss, and returns it. Both have FP32 weights.

    Each routes for itself, unless something happens between the steps, whose effect that would hide.
    """
    split, whole = load(rank, nodes, folder, dtype=torch.float32, **options), unsplit(rank, folder, torch.float32)
    me, curves = models.group_of(split).rank, ([], [])
    optimizers = [torch.optim.AdamW(model.train().parameters(), lr=0.005) for model in (split, whole)]
    for step in range(12):
        batches = texts(split, step)
        with choices_of(split) if between else contextlib.nullcontext(contextlib.nullcontext) as replay:
            loss = split(batches[me], labels=batches[me]).loss
        loss.backward()
        models.average_gradients(split, max_norm=1)
        dist.all_reduce(mean := loss.detach() / len(batches), group=_pairs[0] if nodes == 1 else None)
        curves[0].append(mean.item())
        with replay():
            loss = whole(batches.flatten(0, 1), labels=batches.flatten(0, 1)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(whole.parameters(), 1)
        curves[1].append(loss.item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if between is not None:
            between(split, optimizers[0], step)
    assert curves[0] == pytest.approx(curves[1], rel=0.005 if between else 0.04), curves
    assert curves[0][-1] < 0.75 * curves[0][0], curves
    return split


def save_and_compare(rank, split, folder, like):
    """Asserts that Transformers loads each rank's very weights from a saved checkpoint, whose keys are the usual."""
    split.save_pretrained(folder)
    for got, want in pairs(split, unsplit(rank, folder, split.dtype)):
        same(got, want.detach().cpu())
    files = _checkpoint.Source(folder, {})._files
    assert files.keys() == _checkpoint.Source(like, {})._files.keys()
    others = {"config.json", "generation_config.json", "model.safetensors.index.json"}
    assert {path.name for path in folder.iterdir()} == {*files.values(), *others}


@family
@nodes
def test_training_follows_the_unsplit_model_and_saves_an_ordinary_checkpoint(rank, folders, tmp_path, family, nodes):
    split = train(rank, nodes, folders / family)
    save_and_compare(rank, split, tmp_path / str(rank.number // (2 * nodes)), folders / family)


def test_training_goes_on_across_rebalancing_and_recomputation(rank, folders, tmp_path):
    folder, tables = folders / "deepseek_v3", []

    def between(split, optimizer, step):
        split.gradient_checkpointing_enable()
        if step % 4 == 1:
            tables.append(models.rebalance(split, optimizer))

    split = train(rank, 2, folder, between, replicas=4)
    assert tables[0].keys() == {1, 2} and tables[0] != tables[-1]
    save_and_compare(rank, split, tmp_path, folder)
    again = load(rank, 2, tmp_path, placements=tables[-1])
    for got, want in zip(again.parameters(), split.parameters(), strict=True):
        same(got, want.detach().cpu())


def test_a_model_compiles_to_one_graph_and_runs_under_autocast(rank, folders):
    split = load(rank, 2, folders / "qwen3_moe", dtype=torch.float32, replicas=4)
    batch = texts(split)[rank.number]
    torch.compiler.reset()
    with torch.autocast(rank.device.type, BF16):
        compiled = torch.compile(split, fullgraph=True, backend="eager")
        same(compiled(batch, use_cache=False).logits, split(batch).logits.detach().cpu())


@nodes
def test_ranks_generate_texts_of_their_own_lengths(rank, folders, nodes):
    folder = folders / "mixtral"
    split, whole = load(rank, nodes, folder, dtype=torch.float32), unsplit(rank, folder, torch.float32)
    prompt, more = torch.arange(2 + rank.number, device=rank.device)[None], 1 + 3 * (rank.number % 3)
    text = split.generate(prompt, max_new_tokens=more, do_sample=False)
    assert text.shape == (1, prompt.shape[1] + more)
    logits = whole(text).logits[0, -more - 1 : -1]
    chosen = logits.gather(1, text[0, -more:, None])[:, 0]
    assert (logits.amax(dim=1) - chosen).max() < 0.02 * logits.std()


def test_a_model_reads_a_lost_ranks_experts_again(rank, folders):
    split = load(rank, 2, folders / "mixtral", replicas=4)
    group, batch = models.group_of(split), texts(split)[rank.number]
    with torch.no_grad():
        before = split(batch).logits.cpu()
        dist.barrier()
        if rank.number == 0:
            group.close()
            return
        assert group.recover([1, 2, 3]) == [0]
        assert not torch.equal(split(batch).logits.cpu(), before)
        assert {table.ranks[0] for table in models.rebalance(split).values()} == {()}
        # A near tie in a router may go the other way.
        assert (split(batch).logits.cpu() - before).abs().median() < 0.02 * before.std()
    assert split.generate(batch[:1], max_new_tokens=2, do_sample=False).shape == (1, 14)


def test_a_rank_reads_only_its_own_experts(rank, folders, tmp_path):
    """Each rank gets a copy of the checkpoint without the others' experts."""
    folder = shutil.copytree(folders / "qwen3_moe", tmp_path / str(rank.number))
    others = [f"experts.{expert}." for expert in range(1, 8) if expert // 2 != rank.number]
    rewrite(folder, lambda tensors: {k: v for k, v in tensors.items() if not any(o in k for o in others)})
    for got, want in pairs(load(rank, 2, folder), unsplit(rank, folders / "qwen3_moe")):
        same(got, want.detach().cpu())


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_saving_replaces_a_checkpoint_whole_or_not_at_all(rank, folders, tmp_path, family):
    if rank.number == 0:
        shutil.copytree(folders / family, tmp_path, dirs_exist_ok=True)
    dist.barrier()
    split = load(rank, 2, tmp_path)
    for _ in range(2):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with torch.no_grad():
            for parameter in split.parameters():
                parameter *= 2
        dist.barrier()
        full = mock.patch.object(_checkpoint, "save_file", side_effect=OSError("the disk is full"))
        with full, pytest.raises(shunter.RefusedError, match=r"rank 0 cannot save .* the disk is full"):
            split.save_pretrained(tmp_path)
        dist.barrier()
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        dist.barrier()
        save_and_compare(rank, split, tmp_path, folders / family)


def test_the_example_trains_saves_its_routing_and_generates(rank, folders, tmp_path):
    import tokenizers

    example, start = runpy.run_path(EXAMPLES / "model.py"), tmp_path / "start"
    if rank.number == 0:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        shutil.copytree(folders / "qwen3_moe", start)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(start)
        (tmp_path / "text").write_text("w1 w2 w3 w4 " * 10)
        shunter.Placement(8, [[7, 6, 0], [5, 4], [3, 2], [1, 0]]).save(tmp_path / "layer1.json")

    def run(*arguments):
        dist.barrier()
        with rank.settings(2), contextlib.redirect_stdout(io.StringIO()) as output:
            example["run"](example["parse"]([str(argument) for argument in arguments]))
        dist.barrier()
        return output.getvalue()

    sizes = "--steps", 12, "--length", 8, "--rate", 0.01, "--replicas", 4
    run(start, "train", tmp_path / "text", *sizes, "--save", tmp_path / "tuned", "--routing", tmp_path)
    ids = numpy.load(tmp_path / "layer1.npy")
    assert ids.shape == (12 * 4 * 2 * 8, 2) and set(ids.flat) <= set(range(8))
    output = run(tmp_path / "tuned", "generate", "w1", "w3 w4", "--tokens", 3, "--placements", tmp_path)
    assert output == ["rank 0: w1 w2 w3 w4\n", "rank 1: w3 w4 w1 w2 w3\n", "", ""][rank.number]


def rewrite(folder, change):
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = change({key: value.clone() for key, value in load_file(path).items()})
    save_file(tensors, path, {"format": "pt"})


def configure(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **values}))


def without(part):
    return lambda folder: rewrite(folder, lambda tensors: {k: v for k, v in tensors.items() if part not in k})


DAMAGE = {
    "lacks model.norm.weight": without("model.norm"),
    "lacks model.layers.1.mlp.experts.4.up_proj": without("1.mlp.experts.4.up"),
    "no weights for model.layers.0.mlp.experts": without("0.mlp.experts"),
    r"has the shape \[16, 32\], but the config gives \[24, 32\]": lambda f: configure(f, moe_intermediate_size=24),
    "quantized": lambda folder: configure(folder, quantization_config={"quant_method": "fp8"}),
    "has no experts": lambda folder: configure(folder, mlp_only_layers=[0, 1]),
    "model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "header": lambda folder: (folder / "model.safetensors").write_bytes(b"short"),
}


def test_one_ranks_bad_checkpoint_is_refused_on_all(rank, folders, tmp_path):
    good = folders / "qwen3_moe"
    for number, (reason, damage) in enumerate(DAMAGE.items()):
        if rank.number == 2:
            damage(shutil.copytree(good, tmp_path / str(number)))
        with pytest.raises(shunter.RefusedError, match=f"rank 2 cannot load .*{reason}"):
            load(rank, 2, tmp_path / str(number) if rank.number == 2 else good)
    for reason, options in {
        "device_map is not supported": {"device_map": "auto"},
        "those with experts are": {"placements": {2: shunter.Placement.default(8, 4)}},
        "differ in their models, replicas": {"replicas": 4},
    }.items():
        with pytest.raises(shunter.RefusedError, match=reason):
            load(rank, 2, good, **(options if rank.number == 2 else {}))
    with pytest.raises(shunter.ShunterError, match="load it with replicas"):
        models.rebalance(load(rank, 2, good))
    with pytest.raises(shunter.ShunterError, match=r"not from shunter\.models\.load"):
        models.average_gradients(unsplit(rank, good))
