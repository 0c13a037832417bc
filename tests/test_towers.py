"""Vision towers, from a request's token ids and images down."""

import copy
import functools
import json
import re
import shutil
import subprocess
from fnmatch import fnmatch

import numpy as np
import pytest

from support import fp4, fp8
from support.converting import convert, run_convert
from support.oracle import (
    TIGHT,
    check_tightly,
    check_within_rounding,
    oracle_logprobs,
    random_prompt,
    rounding_tolerance,
    to_bf16,
)
from support.server import refusal
from support.tensors import Tensor, read_tensors
from support.tiny import write_model
from support.towers import (
    SCOPE,
    START,
    TOWER_FAMILIES,
    SeeingOracle,
    converse,
    load_seeing_oracle,
    scored,
    see,
    write_picture,
    write_tower_model,
)

DRAFTING = json.dumps({"method": "mtp", "num_speculative_tokens": 3, "adaptive": False})
# With so few rows, prompts are cut inside images, and an image's stages into pieces.
IN_PIECES = {"max_num_batched_tokens": 64, "speculative_config": DRAFTING}
SMALL_SERVER = ["--device", "cpu", "--max-num-seqs", 2, "--kv-cache-memory-bytes", "32M"]


@pytest.fixture(scope="module")
def tower_model(tmp_path_factory):
    return functools.cache(
        lambda family: write_tower_model(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return functools.partial(write_picture, tmp_path_factory.mktemp("pictures"))


def chat_with_images(model, pictures):
    """Three share a page. One is shrunk and one enlarged, and the last ends within the group of
    positions where the answer begins."""
    parts = [21, pictures(417, 301), pictures(30, 41), 3, pictures(97, 350), 30, pictures(203, 66)]
    length = len(converse(model, *parts).prompt)
    return converse(model, 21 + (2 - length) % 4, *parts[1:])


def bits(answer):
    return answer["tokens"], answer["logprobs"]


# ---- Against transformers ----


@pytest.mark.parametrize("family", TOWER_FAMILIES)
def test_float32_agrees_tightly(build_dir, tower_model, pictures, family):
    model = tower_model(family)
    chat = chat_with_images(model, pictures)
    oracle = SeeingOracle(load_seeing_oracle(model), chat)
    for back_end in ({"device": "cpu", "dtype": "float32"}, {"device": "reference"}):
        [answer] = see(build_dir, model, [chat.request(20, scores=True)], **back_end, **IN_PIECES)
        assert answer["drafts"] > 0 and answer["encoded"] == 4
        check_tightly(oracle, scored(chat, answer))


@pytest.mark.parametrize("family", TOWER_FAMILIES)
def test_agrees_within_rounding(build_dir, tower_model, pictures, family, device):
    model = tower_model(family)
    chat = chat_with_images(model, pictures)
    [answer] = see(build_dir, model, [chat.request(40, scores=True)], device=device, **IN_PIECES)
    check_within_rounding(
        SeeingOracle(load_seeing_oracle(model), chat), scored(chat, answer), to_bf16
    )


def with_reset(model, kind):
    damaged = copy.deepcopy(model)
    for name, parameter in damaged.state_dict().items():
        if fnmatch(name, kind):
            parameter.fill_(1 if "norm" in kind and kind.endswith("weight") else 0)
    return damaged


@pytest.mark.parametrize("family", ["qwen4_exp", "glm5_next"])
def test_the_loosest_bound_has_power(build_dir, tower_model, pictures, family):
    """It notices any one kind of the tower's tensors being reset, and either RoPE going wrong."""
    model = tower_model(family)
    chat = chat_with_images(model, pictures)
    [answer] = see(build_dir, model, [chat.request(20, scores=True)], device="cpu", dtype="float32")
    ours = scored(chat, answer)
    oracle = load_seeing_oracle(model)
    exact = oracle_logprobs(SeeingOracle(oracle, chat), ours.tokens)
    TIGHT.check(ours, exact)
    loosest = rounding_tolerance(SeeingOracle(oracle, chat), ours.tokens, exact, to_bf16)

    def is_noticed(changed):
        prefill, _ = ours.errors(oracle_logprobs(SeeingOracle(changed, chat), ours.tokens))
        return not loosest.allows(prefill)

    kinds = {re.sub(r"\.\d+\.", ".*.", name) for name in oracle.state_dict() if "visual" in name}
    assert len(kinds) >= 21
    assert [kind for kind in sorted(kinds) if not is_noticed(with_reset(oracle, kind))] == []

    turned = copy.deepcopy(oracle)
    rope = turned.model.visual.rotary_pos_emb
    rope.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1].flip(-1)))
    assert is_noticed(turned)
    if family != "glm5_next":  # whose text has no RoPE
        rope = oracle.model.language_model.rotary_emb
        rope.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1][[0, 2, 1]]))
        assert is_noticed(oracle)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm5_next"])
def test_a_tower_in_mxfp8_stays_near(build_dir, tower_model, pictures, family, device):
    model = tower_model(family)
    chat = converse(model, 9, pictures(203, 166), 20)
    request = [chat.request(0, scores=True)]
    [stored] = see(build_dir, model, request, device=device)
    [rounded] = see(build_dir, model, request, device=device, module_format="visual=mxfp8")
    other = converse(model, 9, pictures(203, 166, 1), 20).request(0, scores=True)
    [of_another] = see(build_dir, model, [other], device=device)
    errors, changes = (
        np.abs(np.array(answer["logprobs"]) - stored["logprobs"])
        for answer in (rounded, of_another)
    )
    assert not errors[:9].any()
    assert 0 < errors.mean() < changes.mean() / 3


def with_quantized_tower(model, folder, dialect, scope):
    """All its linear modules, and an oracle with their values. It is stored under `scope`."""
    shutil.copytree(model.parent, folder)
    tower = {name: tensor for name, tensor in read_tensors(model).items() if SCOPE in name}
    values = {name: Tensor("F32", tensor.floats()) for name, tensor in tower.items()}
    names = [name for name in values if values[name].data.ndim == 2 and "pos_embed" not in name]
    if dialect == "nvfp4":
        stored, values = fp4.modelopt_checkpoint(values, names)
    else:
        stored = dict(values)
        whole = [name for name in names if dialect != "mxfp8" or "attn" in name]
        fp8.with_fp8(stored, values, whole, fp8.DIALECTS[dialect])
    stored = {name.replace(SCOPE, scope): tensor for name, tensor in stored.items()}
    for name, new in {"model": stored, "oracle": values}.items():
        config = json.loads((folder / name / "config.json").read_text())
        text = read_tensors(model.parent / name).items()
        write_model(folder / name, config, {k: v for k, v in text if k not in tower} | new)
    return folder / "model"


@pytest.mark.parametrize(
    ("family", "dialect", "scope"),
    [
        ("qwen3_5_moe", "compressed", SCOPE),
        ("qwen3_5_moe", "nvfp4", "visual"),
        ("qwen4_exp", "mxfp8", SCOPE),
        ("glm5_next", "block", SCOPE),
        ("glm5_next", "nvfp4", SCOPE),
    ],
)
def test_a_tower_that_is_stored_quantized(
    build_dir, tower_model, pictures, tmp_path, family, dialect, scope, device
):
    model = with_quantized_tower(tower_model(family), tmp_path / "new", dialect, scope)
    chat = converse(model, 9, pictures(203, 166), 20)
    oracle = SeeingOracle(load_seeing_oracle(model), chat)
    request = [chat.request(20, scores=True)]
    if device == "cpu":
        [answer] = see(build_dir, model, request, device=device, dtype="float32")
        check_tightly(oracle, scored(chat, answer))
    else:
        [answer] = see(build_dir, model, request, device=device)
        check_within_rounding(oracle, scored(chat, answer), to_bf16)


# ---- The same bits ----


@pytest.mark.parametrize("family", ["qwen4_exp", "glm5_next"])
def test_bits_depend_on_no_batch_piece_or_replica(build_dir, tower_model, pictures, family, device):
    model = tower_model(family)
    requests = [
        chat_with_images(model, pictures).request(12),
        converse(model, 5, pictures(300, 280), 2).request(30),
        {"prompt": random_prompt(9, START), "images": [], "max_tokens": 40},
    ]
    alone = see(build_dir, model, *([request] for request in requests), device=device)
    manners = [IN_PIECES | {"threads": 1}]
    manners += [{"data_parallel_size": 2}] if device == "cpu" else []
    for manner in manners:
        together = see(build_dir, model, requests, device=device, **manner)
        assert list(map(bits, together)) == list(map(bits, alone))


def test_ranks_agree_with_transformers(build_dir, tower_model, pictures, device):
    model = tower_model("qwen3_5_moe")
    chat = chat_with_images(model, pictures)
    ranks = {"tensor_parallel_size": 2, "share_gpu": device == "cuda", **IN_PIECES}
    [answer] = see(build_dir, model, [chat.request(40, scores=True)], device=device, **ranks)
    check_within_rounding(
        SeeingOracle(load_seeing_oracle(model), chat), scored(chat, answer), to_bf16
    )


# ---- The cache ----


@pytest.mark.parametrize("family", ["qwen4_exp", "glm5_next"])
def test_a_chat_resumes_from_disk(build_dir, tower_model, pictures, tmp_path, family, device):
    model = tower_model(family)
    options = {"device": device, "cache_dir": str(tmp_path)}
    opening = [70, pictures(300, 280), 10]
    first = converse(model, *opening).request(8)
    [answer] = see(build_dir, model, [first], **options)
    turn = converse(model, *opening, answer["tokens"], 5, pictures(97, 150), 4).request(8)

    [resumed] = see(build_dir, model, [turn], **options)
    assert resumed["cached"] == len(first["prompt"]) + 7
    assert (resumed["decoded"], resumed["encoded"]) == (1, 1)
    [_, unbroken] = see(build_dir, model, [first], [turn], device=device)
    assert bits(resumed) == bits(unbroken)

    # This checkpoint lies inside the image, which the engine must now decode by itself.
    [retried] = see(build_dir, model, [first], **options)
    assert (retried["cached"], retried["decoded"], retried["encoded"]) == (128, 1, 1)
    assert bits(retried) == bits(answer)


@pytest.mark.parametrize("before", [62, 63, 70, 126])
def test_another_image_hits_only_before_its_start(
    build_dir, tower_model, pictures, tmp_path, before
):
    model = tower_model("qwen3_5_moe")
    options = {"device": "cpu", "cache_dir": str(tmp_path)}
    first, second, third = (
        converse(model, before, pictures(200, 200, seed), 90).request(4) for seed in range(3)
    )
    assert first["prompt"] == second["prompt"]
    _, same, in_pool = see(build_dir, model, [first], [first], [second], **options)
    [on_disk] = see(build_dir, model, [third], **options)
    [requantized] = see(build_dir, model, [first], module_format="visual=mxfp8", **options)
    assert same["cached"] > before + 64 and same["encoded"] == 1
    assert max(other["cached"] for other in (in_pool, on_disk, requantized)) <= before + 1
    assert bits(in_pool) == bits(*see(build_dir, model, [second], device="cpu")) != bits(same)


def test_text_has_the_same_bits_and_keys_without_the_tower(
    build_dir, tower_model, tmp_path, device
):
    model = tower_model("qwen4_exp")
    options = {"device": device, "cache_dir": str(tmp_path)}
    text = {"prompt": [*random_prompt(140, START), START, START + 1], "images": [], "max_tokens": 6}
    [without] = see(build_dir, model, [text], language_model_only=True, **options)
    [beside] = see(build_dir, model, [text], **options)
    assert beside["cached"] == 128
    assert bits(beside) == bits(without) == bits(*see(build_dir, model, [text], device=device))


# ---- Starting ----


def change_file(name, change):
    def spoil(folder):
        settings = json.loads((folder / name).read_text())
        change(settings)
        (folder / name).write_text(json.dumps(settings))

    return spoil


def change_tensors(tensors):
    def spoil(folder):
        config = json.loads((folder / "config.json").read_text())
        write_model(folder, config, copy.deepcopy(read_tensors(folder)) | tensors)

    return spoil


PADDED = f"{SCOPE}.blocks.0.mlp.linear_fc2"
FAULTS = {
    "no preprocessor_config.json": lambda folder: (folder / "preprocessor_config.json").unlink(),
    "not those of the image processor": change_file(
        "preprocessor_config.json", lambda settings: settings.update(patch_size=14)
    ),
    "deepstack_visual_indexes": change_file(
        "config.json", lambda config: config["vision_config"].update(deepstack_visual_indexes=[0])
    ),
    "is U8, but must be": change_tensors(
        {f"{SCOPE}.patch_embed.proj.weight": Tensor("U8", np.zeros((64, 32), np.uint8))}
    ),
    "proj.weight_scale is missing": change_tensors(
        {f"{SCOPE}.blocks.1.attn.proj.weight": Tensor("U8", np.zeros((64, 32), np.uint8))}
    ),
    "fc2.weight has a value that is not finite": change_tensors(
        {
            f"{PADDED}.weight": Tensor("F8_E4M3", np.full((64, 144), 0x7F, np.uint8)),
            f"{PADDED}.weight_scale": Tensor.of(np.ones(1), "F32"),
        }
    ),
    "unexpected tensor": change_tensors({f"{SCOPE}.more.weight": Tensor.of(np.ones(2), "F32")}),
    "not finite": change_tensors(
        {f"{SCOPE}.blocks.0.attn.proj.weight": Tensor.of(np.full((64, 64), np.inf), "F32")}
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_tower_leaves_text(serve, tower_model, tmp_path, fault):
    folder = shutil.copytree(tower_model("qwen4_exp"), tmp_path / "model")
    FAULTS[fault](folder)
    server = serve(folder, *SMALL_SERVER)
    [notice] = re.findall("skipping the vision tower.*", server.log)
    assert fault in notice
    server.complete([1, 2, 3], max_tokens=2)


def test_a_converted_model_still_sees(nybble, build_dir, tower_model, pictures, tmp_path):
    model, converted = tower_model("qwen3_5_moe"), tmp_path / "converted"
    subprocess.run([nybble, "convert", model, converted, "-q", "nvfp4"], check=True)
    request = converse(model, 3, pictures(90, 70), 3).request(1)
    [answer] = see(build_dir, converted, [request], device="cpu")
    assert answer["encoded"] == 1


def test_convert_says_that_it_copies_the_tower(nybble, tower_model, tmp_path):
    rule = ["--module-format", "visual=mxfp8"]
    status, log = run_convert(nybble, tower_model("qwen4_exp"), tmp_path / "new", *rule)
    assert status == 1 and "is for the vision tower, which convert copies" in log


def test_convert_does_not_call_an_fp8_tower_unquantized(nybble, tower_model, tmp_path):
    model = with_quantized_tower(tower_model("qwen3_5_moe"), tmp_path / "old", "compressed", SCOPE)
    config = json.loads((model / "config.json").read_text())
    settings = fp8.COMPRESSED | {"ignore": ["re:.*language_model.*", "lm_head"]}
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    new = convert(nybble, model, tmp_path / "new", "--module-format", "experts=nvfp4")
    ignored = json.loads((new / "config.json").read_text())["quantization_config"]["ignore"]
    assert [name for name in ignored if SCOPE in name] == [f"{SCOPE}.pos_embed"]


def test_a_rule_cannot_round_a_quantized_tower_again(serve, tower_model, tmp_path):
    model = with_quantized_tower(tower_model("qwen3_5_moe"), tmp_path / "old", "compressed", SCOPE)
    assert "visual=mxfp8" in refusal(serve, model, *SMALL_SERVER, "--module-format", "visual=mxfp8")


def test_a_rule_for_the_tower_must_match(serve, tower_model):
    flags = [tower_model("qwen4_exp"), *SMALL_SERVER, "--module-format"]
    assert "matches no projection" in refusal(serve, *flags, "visual.nothing=mxfp8")
    serve(*flags, "visual=mxfp8", "--language-model-only")


def test_the_plan_counts_the_tower_unless_it_does_not_fit(nybble, pytestconfig):
    def plan(*flags):
        shape = pytestconfig.rootpath / "bench/shapes/hybrid-35b-a3b-vision"
        command = [nybble, "inspect", shape, "--json", "--max-num-seqs", "4", *flags]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    roomy = ["--device-memory", "80G"]
    seeing, blind = plan(*roomy)["plan"], plan(*roomy, "--language-model-only")["plan"]
    assert 0.85e9 < seeing["weight_bytes"] - blind["weight_bytes"] < 0.95e9
    assert 0.9e9 < seeing["step_bytes"] - blind["step_bytes"] < 1.2e9

    tight = ["--device-memory", "26G", "--max-model-len"]
    most = plan(*tight[:2], "--language-model-only")["plan"]["max_model_len"]
    report = plan(*tight, str(most - 1024))
    assert report["plan"]["weight_bytes"] == blind["weight_bytes"]
    assert "skipping the vision tower" in json.dumps(report)
