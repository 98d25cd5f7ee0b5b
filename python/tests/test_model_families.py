"""Every family of Transformers' that has experts, against its unsplit model. This writes a table in docs/models.md."""

import os
import re
from pathlib import Path

import pytest
from split import close, load, models, pool_of, same_gradients, same_weights, share, stop_pools, texts  # noqa: F401

# isort: split
import families
from safetensors.torch import load_file, save_file

import shunter

PAGE = Path(__file__).parents[2] / "docs/models.md"
ALL = families.with_experts()
# These have a form of experts, of checkpoint or of plan that no other test meets.
ROUTINE = "gemma4_text", "llama4", "nemotron_h", "qwen3_5_moe", "qwen3_vl_moe", "bailing_hybrid", "jetmoe"
OWN_EXPERTS = "does not use Transformers' interface for experts"
REFUSED = dict.fromkeys(["dbrx", "doge", "jetmoe", "nllb-moe", "switch_transformers"], OWN_EXPERTS)
REFUSED["diffusion_gemma"] = "shares experts between its layers"
REFUSED_BY_LOAD = {"openai_privacy_filter": "is not a model that generates text"}


def compare(rank, name, folder, way):
    kind = families.kind_of(name)
    if reason := REFUSED.get(name) or (way == "replicas" and REFUSED_BY_LOAD.get(name)):
        with pytest.raises(shunter.ShunterError, match=reason):
            load(way, folder, kind)
        return
    split, whole = load(way, folder, kind), kind.from_pretrained(folder).to(rank.device)
    assert type(split).__name__.removeprefix("FSDP") == type(whole).__name__
    split.save_pretrained(folder / way)
    same_weights(kind.from_pretrained(folder / way), whole, 0)
    batch = texts(rank)[: rank.size]
    logits = []
    for model, tokens in (split, share(rank, batch)), (whole, batch):
        logits.append(model(**families.inputs(name, tokens)).logits)
        logits[-1].cos().mean().backward()
    close(logits[0], share(rank, logits[1]))
    models.average_gradients(split)
    same_gradients(split, whole, 5e-3)


def check(name, folder, device, cases):
    families.build(name).save_pretrained(folder)
    compare_on(name, folder, device, cases)


def compare_on(name, folder, device, cases):
    for size, way in cases:
        failure = pool_of(size, device).run(compare, device, {"name": name, "folder": folder, "way": way})
        assert failure is None, f"{way}: {failure}"


@pytest.mark.tier("full")
@pytest.mark.parametrize("name", ROUTINE)
def test_a_family_matches_on_two_ranks(name, tmp_path, device):
    check(name, tmp_path, device, [(2, "fsdp"), (2, "replicas")])


@pytest.mark.tier("long")
@pytest.mark.parametrize("name", ALL)
def test_every_family_matches(name, tmp_path, device):
    check(name, tmp_path, device, [(4, "fsdp x2"), (2, "replicas")])


@pytest.mark.tier("long")
def test_experts_that_a_checkpoint_has_transposed_load_too(tmp_path, device):
    model = families.build("qwen3_vl_moe")
    model.save_pretrained(tmp_path)
    saved = load_file(path := tmp_path / "model.safetensors")
    turned = {key: value.mT.contiguous() for key, value in saved.items() if key.endswith("experts.down_proj")}
    assert turned
    save_file(saved | turned, path, {"format": "pt"})
    same_weights(type(model).from_pretrained(tmp_path), model, 0)
    compare_on("qwen3_vl_moe", tmp_path, device, [(2, "fsdp"), (2, "replicas")])


def test_the_page_lists_the_families():
    def names(chosen):
        return ", ".join(f"`{name}`" for name in chosen)

    rows = [f"| Both ways | {names(name for name in ALL if name not in REFUSED | REFUSED_BY_LOAD)} |"]
    for outcome, reasons in ("Refused by `load`", REFUSED_BY_LOAD), ("Refused", REFUSED):
        for reason in dict.fromkeys(reasons.values()):
            rows.append(f"| {outcome}: each {reason} | {names(name for name in reasons if reasons[name] == reason)} |")
    text = PAGE.read_text()
    wanted = re.sub(r"(\| Model types \|\n.*\n)(\|.*\n)*", lambda head: head[1] + "\n".join(rows) + "\n", text)
    if os.environ.get("SHUNTER_TEST_REWRITE") == "1":
        PAGE.write_text(text := wanted)
    assert text == wanted and rows[0] in text, "run this test with SHUNTER_TEST_REWRITE=1"
