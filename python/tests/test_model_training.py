"""Training split Transformers models with the usual tools, against the same models unsplit."""

# The tests name the fixtures that they import.
# ruff: noqa: F811

import contextlib
import gc
import io
import json
import os
import runpy
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from split import (  # noqa: F401
    BATCH,
    adam,
    close,
    everyone,
    folders,
    full,
    load,
    models,
    pool_of,
    rank,
    same_gradients,
    same_weights,
    share,
    size,
    step,
    stop_pools,
    texts,
    transformers,
    unsplit,
    ways,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shunter
from shunter.models import _parts

peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")
EXAMPLE = Path(__file__).parents[2] / "examples/python/model.py"


def follow(rank, way, ours, theirs, steps, **options):
    """Takes two models with their optimizers, and asserts that the split one has the other's losses and weights."""
    for seed in steps:
        want = step(rank, *theirs, seed, **options)
        assert step(rank, *ours, seed, way, **options) == pytest.approx(want, rel=1e-3), seed
    same_weights(ours[0], theirs[0], 5e-3)


def trainable(model, **options):
    return model, adam(model, **options)


@ways((2, "fsdp"), (2, "load"), (4, "fsdp x2"), (4, "replicas x2"))
def test_training_follows_with_clipping_accumulation_and_recomputation(rank, folders, way):
    # These are the optimizer's kernels on a GPU, which take all parameters at once.
    kernel = {"foreach" if rank.size == 2 else "fused": True}
    ours = trainable(load(way, folders / "qwen3_moe"), **kernel)
    theirs = trainable(unsplit(rank, folders / "qwen3_moe"))
    follow(rank, way, ours, theirs, range(2), pieces=2)
    if way.startswith("replicas"):
        assert len({repr(tables) for tables in everyone(models.rebalance(*ours))}) == 1
    ours[0].gradient_checkpointing_enable()
    follow(rank, way, ours, theirs, range(2, 4))


@ways((2, "load"), (2, "replicas"), (4, "replicas x2"))
def test_averaging_after_each_backward_pass_gives_the_same_gradients(rank, folders, way):
    split, whole = load(way, folders / "mixtral").train(), unsplit(rank, folders / "mixtral")
    for seed in range(3):
        for model, batch in (split, share(rank, texts(rank, seed))), (whole, texts(rank, seed)):
            if seed == 1:
                model.zero_grad(set_to_none=False)
            model(batch, labels=batch).loss.backward()
        close(models.average_gradients(split), torch.nn.utils.clip_grad_norm_(whole.parameters(), torch.inf))
    models.average_gradients(split)
    same_gradients(split, whole)


def test_only_a_parameter_that_some_rank_has_used_gets_a_gradient(rank, folders):
    split, batch = load("load", folders / "mixtral").train(), share(rank, texts(rank))
    split.unused, split.rare = (torch.nn.Parameter(torch.ones((), device=rank.device)) for _ in range(2))
    (split(batch, labels=batch).loss + (split.rare if rank.number == 0 else 0)).backward()
    models.average_gradients(split)
    assert split.unused.grad is None and split.rare.grad == 1 / rank.size


@full
@ways((2, "fsdp"), (2, "load"), (4, "fsdp x2"), (4, "load x2"))
@pytest.mark.parametrize("spoiled", ["experts.down_proj", "q_proj.weight"])
def test_all_ranks_skip_a_step_that_overflows_fp16_on_one(rank, folders, way, spoiled):
    split, whole = load(way, folders / "mixtral"), unsplit(rank, folders / "mixtral")
    runs = [(*trainable(model), torch.amp.GradScaler(rank.device.type, 1024.0)) for model in (split, whole)]
    for seed in range(3):
        losses = []
        for (model, optimizer, scaler), its_way in zip(runs, (way, None), strict=True):
            parameter = next(value for name, value in model.named_parameters() if name.endswith(spoiled))

            def unscale(optimizer, parameter=parameter, scaler=scaler):
                getattr(parameter.grad, "_local_tensor", parameter.grad)[0] = torch.inf
                type(scaler).unscale_(scaler, optimizer)

            overflows = seed == 1 and (its_way is None or rank.number == rank.size - 1)
            with mock.patch.object(scaler, "unscale_", unscale) if overflows else contextlib.nullcontext():
                losses.append(step(rank, model, optimizer, seed, its_way, scaler=scaler))
        assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert [scaler.get_scale() for _, _, scaler in runs] == [512, 512]
    same_weights(split, whole, 0.05)


def lora(targets):
    return peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets)


@full
@ways((2, "fsdp"), (2, "load"), (4, "fsdp x2"), (4, "replicas"))
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"], ids=["dense", "all"])
def test_lora_follows_and_its_adapter_loads_on_the_unsplit_model(rank, folders, tmp_path, way, targets):
    folder, pairs = folders / "qwen3_moe", []
    for model, seed in (load(way, folder), rank.number), (unsplit(rank, folder), 0):
        torch.manual_seed(seed)
        pairs.append(trainable(peft.get_peft_model(model, lora(targets))))
    (split, optimizer), (whole, _) = pairs
    assert any("experts.lora_B" in name for name, _ in split.named_parameters()) == (targets == "all-linear")
    follow(rank, way, *pairs, range(2))
    if way == "replicas":
        models.rebalance(split, optimizer)
    split.gradient_checkpointing_enable()
    follow(rank, way, *pairs, [2])
    split.save_pretrained(tmp_path, is_main_process=rank.number == 0)
    dist.barrier()
    batch = share(rank, texts(rank))
    with torch.no_grad():
        want = whole(batch).logits
        close(peft.PeftModel.from_pretrained(unsplit(rank, folder), tmp_path)(batch).logits, want, 5e-3)
        again = peft.PeftModel.from_pretrained(load(way, folder), tmp_path)
        close(again(batch).logits, want, 5e-3)
        assert again.generate(batch[:1], max_new_tokens=1 + rank.number).shape == (1, 13 + rank.number)
        if not way.startswith("fsdp"):
            close(again.merge_and_unload()(batch).logits, want, 5e-3)


def run(size, device, function, **arguments):
    failure = pool_of(size, device).run(function, device, arguments)
    assert failure is None, failure


def no_copies():
    return mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("a shard was copied"))


def train_and_save(rank, way, folder, checkpoint):
    model, optimizer = trainable(load(way, folder))
    for seed in range(2):
        step(rank, model, optimizer, seed, way)
        if way.startswith("replicas"):
            models.rebalance(model, optimizer)
        with no_copies():
            models.save_checkpoint(checkpoint, model, optimizer, {"steps": seed + 1})
    assert len(list(checkpoint.iterdir())) == 2


def resume(rank, way, folder, checkpoint):
    ours, theirs = trainable(load(way, folder)), trainable(unsplit(rank, folder))
    with no_copies():
        assert models.load_checkpoint(checkpoint, *ours) == {"steps": 2}
    for seed in range(2):
        step(rank, *theirs, seed)
    follow(rank, way, ours, theirs, range(2, 4))


@full
@pytest.mark.parametrize(
    ("first", "second"),
    [((4, "replicas"), (2, "fsdp")), ((2, "fsdp"), (4, "replicas x2")), ((4, "fsdp x2"), (2, "load"))],
    ids=str,
)
def test_training_resumes_on_other_ranks(folders, tmp_path, device, first, second):
    places = {"folder": folders / "qwen3_moe", "checkpoint": tmp_path}
    run(first[0], device, train_and_save, way=first[1], **places)
    run(second[0], device, resume, way=second[1], **places)


def die_while_saving(rank, way, folder, checkpoint):
    model, optimizer = trainable(load(way, folder))
    step(rank, model, optimizer, 5, way)
    # The ranks have written their files by then.
    with mock.patch.object(dcp.FileSystemWriter, "finish", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)):
        models.save_checkpoint(checkpoint, model, optimizer)


@full
def test_a_kill_during_a_save_leaves_the_earlier_checkpoint_whole(folders, tmp_path, device):
    arguments = {"way": "load", "folder": folders / "qwen3_moe", "checkpoint": tmp_path}
    run(2, device, train_and_save, **arguments)
    assert "the process died" in pool_of(2, device).run(die_while_saving, device, arguments)
    run(2, device, resume, **arguments)


@full
def test_a_bad_checkpoint_is_refused(rank, folders, tmp_path):
    model, optimizer = trainable(load("load", folders / "qwen3_moe"))
    with pytest.raises(shunter.RefusedError, match=r"cannot load .*checkpoint\.json"):
        models.load_checkpoint(tmp_path, model)
    with pytest.raises(shunter.RefusedError, match="not JSON serializable"):
        models.save_checkpoint(tmp_path, model, extra=model)
    models.save_checkpoint(tmp_path, model, optimizer)
    assert models.load_checkpoint(tmp_path, model, optimizer) is None and not optimizer.state
    with pytest.raises(shunter.RefusedError, match=r"cannot load .*(Missing key|Size mismatch)"):
        models.load_checkpoint(tmp_path, load("load", folders / "mixtral"))
    if rank.number == 0:
        (tmp_path / "checkpoint.json").write_text('{"version": 2}')
    dist.barrier()
    with pytest.raises(shunter.RefusedError, match="has version 2, and this release reads up to 1"):
        models.load_checkpoint(tmp_path, model)


@full
def test_pytorchs_own_checkpoint_fits_another_table(rank, folders, tmp_path):
    """With no replicas, the shapes alone would not show that the experts have moved."""
    folder = folders / "mixtral"
    first, second = (trainable(models.load(folder, replicas=0)) for _ in range(2))
    theirs = trainable(unsplit(rank, folder))
    follow(rank, "load", first, theirs, [0])
    assert shunter.Placement.default(8, 2) not in models.rebalance(*first).values()
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    follow(rank, "load", second, theirs, [1])
    third = trainable(models.load(folder, replicas=2))
    for ours, source in zip(third, second, strict=True):
        ours.load_state_dict(source.state_dict())
    follow(rank, "load", third, theirs, [2])


@full
@pytest.mark.parametrize("size", [4])
def test_tools_that_would_mix_up_the_experts_are_refused(rank, folders, tmp_path):
    split, whole = load("load", folders / "mixtral"), unsplit(rank, folders / "mixtral")
    for tool in (
        torch.nn.parallel.DistributedDataParallel,
        lambda model: fully_shard(model.model.layers[0]),
        lambda model: transformers.Trainer(model, settings(rank, tmp_path)),
    ):
        with pytest.raises(shunter.ShunterError, match='ep_implementation="shunter"'):
            tool(split)
    import accelerate

    with pytest.raises((ValueError, shunter.ShunterError), match=r"DTensor|ep_implementation"):
        accelerate.Accelerator(cpu=rank.device.type == "cpu").prepare(split)
    same_weights(split, whole, 0)
    pair = dist.new_subgroups(2)[0]
    with pytest.raises(shunter.ShunterError, match="data_parallel=False"):
        models.average_gradients(models.load(folders / "mixtral", pair))
    assert models.average_gradients(models.load(folders / "mixtral", pair, data_parallel=False)) == 0
    with pytest.raises(shunter.ShunterError, match="one rank of each expert group"):
        models.load(folders / "mixtral", pair, data_parallel=pair)


def settings(rank, folder, kind=transformers.TrainingArguments, pieces=1, **options):
    """Has a trainer do what `step` does with `adam`."""
    usual = {
        "use_cpu": rank.device.type == "cpu",
        "per_device_train_batch_size": BATCH // rank.size // pieces,
        "gradient_accumulation_steps": pieces,
        "train_sampling_strategy": "sequential",
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.5,
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(folder, **usual | options)


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w0")


def use_trainer(rank, way, folder, output, sft=False, targets=None, resume=None, error=1e-3, **options):
    """Asserts that a trainer has the unsplit model's losses and weights."""
    import datasets
    import pyarrow

    rows = [row.tolist() for seed in range(4) for row in texts(rank, seed)]
    data = datasets.Dataset(pyarrow.table({"input_ids": rows, "labels": rows}), fingerprint="rows")
    split, whole = load(way, folder), unsplit(rank, folder)
    if targets:
        torch.manual_seed(0)
        whole = peft.get_peft_model(whole, lora(targets))
        torch.manual_seed(rank.number)
        split = peft.get_peft_model(split, lora(targets))
    if sft:
        arguments = settings(rank, output, trl.SFTConfig, router_aux_loss_coef=0, **options)
        trainer = trl.SFTTrainer(split, arguments, train_dataset=data, processing_class=tokenizer())
    else:
        trainer = transformers.Trainer(split, settings(rank, output, **options), train_dataset=data, eval_dataset=data)
    if options.get("fp16") and trainer.accelerator.scaler is None:
        # Accelerate scales the loss only on a GPU.
        vars(trainer.accelerator).update(scaler=torch.amp.GradScaler("cpu", 1024.0), native_amp=True)
    living = set(_parts._living)
    gc.disable()
    try:
        trainer.train(resume)
        assert living.issuperset(_parts._living), "a model that was read from a checkpoint still takes memory"
    finally:
        gc.enable()
    optimizer = adam(whole, weight_decay=0)
    want = [step(rank, whole, optimizer, seed) for seed in range(4)]
    assert [entry["loss"] for entry in trainer.state.log_history if "loss" in entry] == pytest.approx(want, rel=error)
    same_weights(split, whole, 5 * error)
    dist.barrier()
    last = output / "checkpoint-4"
    saved = peft.PeftModel.from_pretrained(unsplit(rank, folder), last) if targets else unsplit(rank, last)
    same_weights(split, saved, 0)


@full
@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ((2, "fsdp"), (4, "fsdp x2"), {"pieces": 2}),
        ((4, "fsdp"), (2, "fsdp"), {"sft": True}),
        ((2, "fsdp"), (4, "fsdp"), {"sft": True, "targets": "all-linear"}),
    ],
    ids=["Trainer", "SFTTrainer", "LoRA"],
)
def test_a_trainer_follows_and_resumes_on_other_ranks(folders, tmp_path, device, first, second, options):
    options = {"folder": folders / "qwen3_moe", "output": tmp_path, **options}
    run(first[0], device, use_trainer, way=first[1], **options)
    # This is what a kill during the last save leaves.
    (tmp_path / "checkpoint-4/trainer_state.json").write_text("")
    run(second[0], device, use_trainer, way=second[1], resume=True, **options)
    assert json.loads((tmp_path / "checkpoint-4/trainer_state.json").read_text())["global_step"] == 4


def test_a_trainer_evaluates_and_loads_the_best_model(rank, folders, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "eval_on_start": True}
    use_trainer(rank, "fsdp", folders / "mixtral", tmp_path, **options)


@full
def test_a_trainer_clips_the_unscaled_gradients_in_fp16(rank, folders, tmp_path):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    use_trainer(rank, "fsdp", folders / "mixtral", tmp_path, fp16=True, error=0.02)
    AcceleratorState._reset_state()


@full
def test_the_example_trains_resumes_saves_its_routing_and_generates(rank, folders, tmp_path):
    example, start, tuned = runpy.run_path(EXAMPLE), tmp_path / "start", tmp_path / "tuned"
    if rank.number == 0:
        tokenizer().save_pretrained(shutil.copytree(folders / "qwen3_moe", start))
        (tmp_path / "text").write_text("w1 w2 w3 w4 " * 40)
        shunter.Placement(8, [[7, 6, 0, 5, 4], [3, 2, 1, 0]]).save(tmp_path / "layer1.json")

    def call(*arguments):
        dist.barrier()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            options = example["parse"]([str(argument) for argument in arguments])
            options.task(options)
        dist.barrier()
        return output.getvalue()

    train = start, "train", tmp_path / "text", "--save", tuned, "--steps", 20, "--length", 7, "--rate", 0.02
    assert call(*train, "--stop", 5, "--dtype", "float32").count("'loss'") == 5
    assert call(*train, "--resume", "--dtype", "float32").count("'loss'") == 15
    output = call(tuned, "generate", "w1", "w3 w4", "--tokens", 3, "--placements", tmp_path, "--routing", tmp_path)
    assert output == ["rank 0: w1 w2 w3 w4\n", "rank 1: w3 w4 w1 w2 w3\n"][rank.number]
    ids = numpy.load(tmp_path / "layer1.npy")
    assert ids.shape == (7, 2) and set(ids.flat) <= set(range(8))
