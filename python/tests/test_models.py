"""Ordinary calls on split Transformers models, against the same models unsplit."""

# The tests name the fixtures that they import.
# ruff: noqa: F811

import copy
import json
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from split import (  # noqa: F401
    close,
    folders,
    full,
    load,
    models,
    rank,
    same_gradients,
    same_weights,
    share,
    size,
    stop_pools,
    texts,
    unsplit,
    ways,
)

import shunter
from shunter.models import _saving

both = ways((2, "fsdp"), (2, "load"), (4, "fsdp x2"), (4, "replicas"))


@ways(
    (2, "fsdp", "qwen3_moe"),
    (2, "load", "qwen3_moe"),
    (2, "replicas", "gpt_oss"),
    (4, "fsdp", "gpt_oss"),
    (4, "fsdp x2", "mixtral"),
    (4, "tp", "mixtral"),
    (4, "load", "granitemoe"),
    (4, "load x2", "mixtral"),
    (4, "replicas x2", "qwen3_moe"),
    more=["family"],
)
@pytest.mark.parametrize("kernel", ["grouped_mm", "eager"])
def test_logits_and_gradients_match_the_unsplit_model(rank, folders, way, family, kernel):
    split, whole = load(way, folders / family, experts_implementation=kernel).train(), unsplit(rank, folders / family)
    batch = texts(rank)
    mine = share(rank, batch, way)
    with mock.patch("torch.sort", side_effect=AssertionError("the rows were sorted again")):
        ours = split(mine, labels=mine)
    theirs = whole(batch, labels=batch)
    close(ours.logits, share(rank, theirs.logits, way))
    ours.loss.backward()
    theirs.loss.backward()
    close(models.average_gradients(split, 0.1), torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
    same_gradients(split, whole)


@pytest.mark.parametrize("way", ["fsdp", "load"])
@pytest.mark.parametrize("kernel", ["grouped_mm", "eager"])
def test_a_rank_may_get_no_rows(rank, folders, way, kernel):
    split, whole = load(way, folders / "gpt_oss", experts_implementation=kernel), unsplit(rank, folders / "gpt_oss")
    for model, batch in (split, share(rank, texts(rank))), (whole, texts(rank)):
        for layer in model.model.layers:
            layer.mlp.router.register_forward_hook(lambda _, __, output: (*output[:2], output[2] % 4))
        model(batch, labels=batch).loss.backward()
    models.average_gradients(split)
    same_gradients(split, whole)


@full
@pytest.mark.parametrize("way", ["fsdp", "load"])
def test_bf16_is_about_as_near_to_fp32_as_in_the_unsplit_model(rank, folders, way):
    folder, batch = folders / "qwen3_moe", share(rank, texts(rank))
    exact = unsplit(rank, folder)(batch).logits
    ours, theirs = (
        (model(batch).logits - exact).abs().median()
        for model in (load(way, folder, dtype=torch.bfloat16), unsplit(rank, folder, dtype=torch.bfloat16))
    )
    assert ours < 1.5 * theirs


@full
def test_a_model_compiles_to_one_graph_and_runs_under_autocast(rank, folders):
    split, batch = load("replicas", folders / "qwen3_moe"), share(rank, texts(rank))
    torch.compiler.reset()
    with torch.autocast(rank.device.type, torch.bfloat16):
        compiled = torch.compile(split, fullgraph=True, backend="eager")
        close(compiled(batch, use_cache=False).logits, split(batch).logits, 0)


@full
@both
def test_ranks_generate_texts_of_their_own_lengths(rank, folders, way):
    split, whole = load(way, folders / "mixtral"), unsplit(rank, folders / "mixtral")
    prompt = torch.arange(3 + 5 * rank.number, device=rank.device)[None]
    usual = {"max_new_tokens": 1 + 2 * ((rank.number + 1) % 3), "do_sample": False}
    for options in (
        {},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
        {"use_cache": False},
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2},
    ):
        want = whole.generate(prompt, **usual, **options, disable_compile=True)
        assert split.generate(prompt, **usual, **options).tolist() == want.tolist(), options


@both
def test_ranks_evaluate_their_own_numbers_of_batches(rank, folders, way):
    split, whole = load(way, folders / "qwen3_moe"), unsplit(rank, folders / "qwen3_moe")
    for dtype, error in (None, 1e-3), (torch.bfloat16, 0.2):
        with models.join(split), torch.no_grad(), torch.autocast(rank.device.type, dtype, enabled=bool(dtype)):
            for seed in range(2 * rank.number):
                close(split(texts(rank, seed)).logits, whole(texts(rank, seed)).logits, error)


@pytest.mark.parametrize("way", ["load", "replicas"])
def test_a_copy_has_weights_and_tables_of_its_own(rank, folders, way):
    split, whole = load(way, folders / "qwen3_moe"), unsplit(rank, folders / "qwen3_moe")
    twin, batch = copy.deepcopy(split), share(rank, texts(rank))
    with torch.no_grad():
        split(batch)
        for parameter in split.parameters():
            parameter.zero_()
    if way == "replicas":
        models.rebalance(split)
    close(twin(batch).logits, whole(batch).logits)
    assert twin.generate(batch[:1], max_new_tokens=1 + rank.number).shape == (1, 13 + rank.number)
    split.load_state_dict(twin.state_dict())
    same_weights(split, whole, 0)


@full
@pytest.mark.parametrize("size", [4])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_model_reads_a_lost_ranks_experts_again(rank, folders, family):
    split, batch = models.load(folders / family, replicas=4), share(rank, texts(rank))
    group, want = models.group_of(split), unsplit(rank, folders / family)(batch).logits
    dist.barrier()
    if rank.number == 0:
        group.close()
        return
    assert group.recover([1, 2, 3]) == [0]
    with torch.no_grad():
        assert not torch.allclose(split(batch).logits, want, atol=0.01)
        assert {table.ranks[0] for table in models.rebalance(split).values()} == {()}
        close(split(batch).logits, want)
    assert split.generate(batch[:1], max_new_tokens=rank.number).shape == (1, 12 + rank.number)


@pytest.mark.parametrize("way", ["fsdp", "load"])
def test_each_dispatch_names_its_layer_for_the_trace(rank, folders, way):
    split = load(way, folders / "qwen3_moe")
    with mock.patch.object(group := models.group_of(split), "dispatch", wraps=group.dispatch) as dispatch:
        split(texts(rank))
    assert [call.kwargs["layer"] for call in dispatch.mock_calls] == [0, 1]


def test_a_rank_reads_only_its_own_experts(rank, folders):
    read, stack = [], torch.stack

    def record(tensors, *arguments, **options):
        read.append(len(tensors))
        return stack(tensors, *arguments, **options)

    with mock.patch("torch.stack", record):
        load("load", folders / "qwen3_moe")
    assert read == [4] * 6


def stored(folder):
    from safetensors.torch import load_file

    return {key for path in folder.glob("*.safetensors") for key in load_file(path)}


@full
@ways(
    (2, "fsdp", "qwen3_moe"),
    (2, "replicas", "mixtral"),
    (4, "fsdp x2", "gpt_oss"),
    (4, "load x2", "granitemoe"),
    more=["family"],
)
def test_saving_replaces_an_ordinary_checkpoint_whole_or_not_at_all(rank, folders, tmp_path, way, family):
    if rank.number == 0:
        shutil.copytree(folders / family, tmp_path, dirs_exist_ok=True)
    dist.barrier()
    split = load(way, folders / family)
    for part, options in (1, {}), (1, {}), (1 << 30, {"max_shard_size": "40KB"}), (1 << 30, {"state_dict": None}):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with torch.no_grad():
            for parameter in split.parameters():
                parameter *= 2
        full = mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError("the disk is full"))
        with full, pytest.raises(shunter.RefusedError, match=r"rank 0 cannot save .* the disk is full"):
            split.save_pretrained(tmp_path)
        dist.barrier()
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        dist.barrier()
        with mock.patch.object(_saving, "_PART_BYTES", part):
            split.save_pretrained(tmp_path, is_main_process=rank.number == 0, **options)
        same_weights(split, unsplit(rank, tmp_path), 0)
        assert stored(tmp_path) == stored(folders / family)
        index, files = tmp_path / "model.safetensors.index.json", {path.name for path in tmp_path.glob("*.safetensors")}
        listed = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        assert files == listed and (len(files) == 1) == ("state_dict" in options)


@full
@pytest.mark.parametrize("way", ["fsdp", "load"])
def test_saving_takes_the_usual_keywords(rank, folders, tmp_path, way):
    split = load(way, folders / "mixtral")
    split.save_pretrained(tmp_path / "a", variant="fp32", save_original_format=False, state_dict=split.state_dict())
    same_weights(split, unsplit(rank, tmp_path / "a", variant="fp32"), 0)
    with mock.patch("huggingface_hub.HfApi") as hub:
        split.save_pretrained(save_directory=tmp_path / "b", push_to_hub=True, repo_id="me/b", private=True)
    assert hub().create_repo.mock_calls == [mock.call("me/b", private=True, exist_ok=True)] * (rank.number == 0)
    assert hub().upload_folder.call_count == (rank.number == 0)
    if way == "fsdp":
        with pytest.raises(shunter.RefusedError, match="give an empty folder"):
            split.save_pretrained(tmp_path / "b", distributed_checkpoint=True)
        split.save_pretrained(tmp_path / "c", distributed_checkpoint=True)
        same_weights(load(way, tmp_path / "c"), unsplit(rank, folders / "mixtral"), 0)


def configure(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **values}))


def without(part):
    def damage(folder):
        from safetensors.torch import load_file, save_file

        path = folder / "model.safetensors"
        save_file({k: v.clone() for k, v in load_file(path).items() if part not in k}, path, {"format": "pt"})

    return damage


DAMAGE = {
    "lacks model.norm.weight": without("model.norm"),
    "lacks some of the 8 experts of model.layers.1.mlp.experts.down_proj": without("1.mlp.experts.1.down"),
    "lacks model.layers.0.mlp.experts": without("0.mlp.experts"),
    "mismatch": lambda folder: configure(folder, moe_intermediate_size=24),
    "has no experts": lambda folder: configure(folder, mlp_only_layers=[0, 1]),
    "model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "header": lambda folder: (folder / "model.safetensors").write_bytes(b"short"),
}


@full
def test_one_ranks_bad_checkpoint_is_refused_on_all(rank, folders, tmp_path):
    good = folders / "qwen3_moe"
    for number, (reason, damage) in enumerate(DAMAGE.items()):
        if rank.number == 0:
            damage(shutil.copytree(good, tmp_path / str(number)))
        with pytest.raises(shunter.RefusedError, match=f"rank 0 cannot load .*{reason}"):
            models.load(tmp_path / str(number) if rank.number == 0 else good)
    for reason, options in {
        "device_map is not supported": {"device_map": "auto"},
        "those with experts are": {"placements": {2: shunter.Placement.default(8, 2)}},
        "differ in their models, replicas": {"replicas": 4},
    }.items():
        with pytest.raises(shunter.RefusedError, match=reason):
            models.load(good, **(options if rank.number == 1 else {}))
    with pytest.raises(shunter.ShunterError, match="with replicas=0"):
        models.rebalance(models.load(good))
    with pytest.raises(shunter.ShunterError, match=r"not from shunter\.models\.load"):
        models.average_gradients(unsplit(rank, good))
