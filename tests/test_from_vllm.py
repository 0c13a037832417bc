"""Launch lines and config files that were written for `vllm serve`."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from support.converting import convert
from support.server import StartError, refusal

SMALL = ("--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "16M")

COMMON = """
    --pipeline-parallel-size 1 --decode-context-parallel-size 1 --dtype bfloat16
    --kv-cache-dtype fp8 --load-format instanttensor --enable-prefix-caching
    --enable-chunked-prefill --enable-auto-tool-choice --enable-prompt-tokens-details
"""
QWEN = """
    --served-model-name Qwen3.8-Flash-Next --tensor-parallel-size 1 --max-model-len 262144
    --max-num-seqs 16 --max-num-batched-tokens 6019 --gpu-memory-utilization 0.96 --block-size 64
    --max-cudagraph-capture-size 64
    --compilation-config '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}'
    --mamba-cache-mode align --mamba-ssm-cache-dtype auto --async-scheduling
    --quantization modelopt_mixed --moe-backend b12x --linear-backend b12x --gdn-decode-kernel b12x
    --no-enable-flashinfer-autotune --mm-encoder-tp-mode data --mm-processor-cache-gb 0
    --language-model-only --reasoning-parser qwen3 --tool-call-parser qwen3_xml
    --speculative-config '{"method":"mtp","moe_backend":"b12x","num_speculative_tokens":3}'
"""
GLM = """
    --prefill-compute-share 0.4 --prefill-schedule-interval 1 --max-parallel-prefills 1
    --max-model-len -1 --kv-cache-memory-bytes 4777312256 --block-size 256
    --recurrent-checkpoint-policy request_boundaries --cp-kv-cache-interleave-size 4
    --dcp-kv-cache-interleave-size 4 --attention-backend B12X --enable-expert-parallel
    --quantization nvfp4_csf --load-format nvfp4_csf --cudagraph-capture-sizes 1 2 4 8 12 16
    --additional-config '{"kda_prefill_backend":"flashkda"}' --enable-cumem-allocator
    --reasoning-parser glm45 --tool-call-parser glm47 --max-num-scheduled-tokens 4096
    --default-chat-template-kwargs '{"reasoning_effort":"high","clear_thinking":false}'
    --override-generation-config '{"temperature":1.0,"top_p":0.95}' --dcp-comm-backend ag_rs
    --kv-offloading-backend native --kv-offloading-size 64 --disable-custom-all-reduce
    --hf-overrides '{"use_index_cache":true}'
"""
DEEPSEEK = """
    --trust-remote-code --revision abc --code-revision abc --prefix-cache-retention-interval 4096
    --no-scheduler-reserve-full-isl --enable-flashinfer-autotune --tokenizer-mode deepseek_v4
    --enable-force-include-usage --enable-request-id-headers --generation-config vllm
    --swa-block-size 128 --prefill-policy round-robin --decode-refill-target auto
    --safetensors-load-strategy lazy --jit-monitor-mode warn --engram-config '{"cpu_offload":false}'
    --kv-transfer-config '{"kv_connector":"LMCacheMPConnector","kv_role":"kv_both"}'
    --prefill-compute-share auto --prefill-compute-half-life smooth --prefix-match-unit 64
    --limit-mm-per-prompt '{"video":0}' --mm-processor-cache-type shm --load-format mxfp4_csf
"""

GLM_PROFILE = """
    --served-model-name GLM-5.3-Flash --quantization modelopt_mixed --block-size 256
    --max-num-seqs 8 --prefill-compute-share 0.4 --max-parallel-prefills 1
    --attention-backend B12X --linear-backend b12x --recurrent-checkpoint-policy request_boundaries
    --reasoning-parser glm45 --tool-call-parser glm47
    --default-chat-template-kwargs '{"reasoning_effort":"high","clear_thinking":false}'
    --override-generation-config '{"temperature":1.0,"top_p":0.95}'
    --speculative-config '{"method":"mtp","num_speculative_tokens":3}'
"""
GLM_ON_2 = """
    --tensor-parallel-size 2 --decode-context-parallel-size 2 --max-model-len -1
    --max-num-batched-tokens 3072 --kv-cache-memory-bytes 4777312256 --load-format safetensors
    --cp-kv-cache-interleave-size 4 --dcp-kv-cache-interleave-size 4 --moe-backend b12x
"""
GLM_ON_3 = """
    --tensor-parallel-size 3 --enable-expert-parallel --moe-backend flashinfer_cutlass
    --max-model-len 1048576 --max-num-batched-tokens 4096
"""
DEEPSEEK_ON_2 = """
    --served-model-name DeepSeek-V4-Flash --tensor-parallel-size 2 --max-model-len -1
    --max-num-seqs 8 --max-num-batched-tokens 4096 --block-size 256 --trust-remote-code
    --tokenizer-mode deepseek_v4 --reasoning-parser deepseek_v4 --tool-call-parser deepseek_v4
    --default-chat-template-kwargs '{"thinking":true,"reasoning_effort":"high"}'
    --speculative-config '{"method":"dspark","num_speculative_tokens":5}'
"""
MIMO_ON_4 = """
    --served-model-name MiMo-V2.6-Flash --tensor-parallel-size 4 --max-model-len 1048576
    --max-num-batched-tokens 4096 --max-num-seqs 8 --prefill-compute-share 0.8
    --reasoning-parser mimo --tool-call-parser mimo --generation-config vllm
    --hf-overrides '{"architectures":["MiMoV2ForCausalLM"]}'
    --speculative-config '{"method":"dflash","num_speculative_tokens":7}'
"""


@pytest.fixture
def show(nybble):
    def show(*arguments, env=None):
        settings = {key: value for key, value in os.environ.items() if key != "VLLM_API_KEY"}
        command = [nybble, "serve", *map(str, arguments), "--print-config"]
        return subprocess.run(command, capture_output=True, text=True, env=settings | (env or {}))

    return show


def settings(result):
    """{name: (value, origin)} for what was given. An ignored flag's name begins with "# "."""
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"^((?:# )?[\w-]+): (\S.*?) +# ([^;\n]*)", result.stdout, re.MULTILINE)
    return {name: (value, origin) for name, value, origin in rows if origin != "default"}


def values(result):
    return {name: value for name, (value, _) in settings(result).items()}


@pytest.fixture
def config(tmp_path):
    def write(text):
        path = tmp_path / "serve.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


def test_the_line_for_qwen38_flash_next_serves(serve, tiny_model):
    model = tiny_model("qwen4_exp", max_position_embeddings=262144)
    server = serve(model, *shlex.split(COMMON + QWEN), "--device", "cpu", "--threads", 1)
    [served] = server.get("/v1/models").json()["data"]
    assert (served["id"], served["max_model_len"]) == ("Qwen3.8-Flash-Next", 262144)
    assert "for up to 16 sequences" in server.log
    answer = server.chat("Hello", model=served["id"], max_tokens=4, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 4

    notices = re.findall(r"^warning: ignoring (.*?): ", server.log, re.MULTILINE)
    assert sorted(", ".join(notices).split(", ")) == [
        "--compilation-config",
        "--gdn-decode-kernel",
        "--linear-backend",
        "--load-format instanttensor",
        "--mamba-cache-mode",
        "--max-cudagraph-capture-size",
        "--mm-encoder-tp-mode",
        "--moe-backend",
    ]
    assert len(notices) == 4  # one for each reason


@pytest.mark.parametrize(
    ("family", "line", "ranks"),
    [
        pytest.param("qwen4_exp", QWEN + "--tensor-parallel-size 2", 2, id="qwen-2"),
        pytest.param("glm5_next", GLM_PROFILE + GLM_ON_2, 2, id="glm-2"),
        pytest.param("glm5_next", GLM_PROFILE + GLM_ON_3, 3, id="glm-3"),
        pytest.param("deepseek_v4", DEEPSEEK_ON_2, 2, id="deepseek-2"),
        pytest.param("mimo_v2_flash", MIMO_ON_4, 4, id="mimo-4"),
    ],
)
def test_the_lines_for_several_cards_serve(
    nybble, serve, tiny_model, tmp_path, family, line, ranks
):
    context = 262144 if family == "qwen4_exp" else 1048576
    source = tiny_model(family, max_position_embeddings=context)
    model = convert(nybble, source, tmp_path / "nvfp4", "-q", "nvfp4")
    server = serve(model, *shlex.split(COMMON + line), "--device", "cpu")
    [served] = server.get("/v1/models").json()["data"]
    assert served["id"] in line.split() and served["max_model_len"] == context
    assert f"{ranks} ranks" in server.log
    answer = server.chat("Hello", model=served["id"], max_tokens=4, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("line", [GLM, DEEPSEEK], ids=["glm", "deepseek"])
def test_the_flags_of_the_other_profiles_are_taken(show, line):
    words = shlex.split(COMMON + line)
    named = {word[2:].removeprefix("no-") for word in words if word.startswith("--")}
    shown = {name.removeprefix("# ").removeprefix("no-") for name in values(show("m", *words))}
    assert shown == named | {"model"}


@pytest.mark.parametrize(
    ("line", "way_out"),
    [
        ("--pipeline-parallel-size 2", "--tensor-parallel-size"),
        ("--nnodes 2", "mpirun"),
        ("--data-parallel-rank 1", "--data-parallel-size"),
        ("--cpu-offload-gb 10", "--embeddings-on-host"),
        ("--ssl-certfile a.pem", "reverse proxy"),
        ("--middleware auth.Check", "no Python"),
        ("--enable-lora", "merge the adapter"),
        ("--hf-token s3cret", "HF_TOKEN"),
    ],
)
def test_what_would_mislead_is_refused(show, line, way_out):
    result = show("m", *line.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert line.split()[0] in result.stderr and way_out in result.stderr
    assert "s3cret" not in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tool-call-parser kimi_k2", "--tool-call-parser kimi_k2 is not supported"),
        ("--reasoning-parser qwen", "--reasoning-parser qwen is not supported"),
        ("--tool-call-parser openai --reasoning-parser qwen3", "Harmony"),
        ("--override-generation-config.top_p 2", "top_p must be"),
        ("--generation-config vlm", "auto, vllm or a folder"),
        ("--default-chat-template-kwargs.messages 1", "cannot set messages"),
        ("--chat-template '{% if'", "--chat-template"),
        ("--chat-template missing.jinja", "--chat-template"),
        ("--module-format mlp=int3", "PATTERN=FORMAT"),
        ("--no-enable-prefix-caching --kv-offloading-size 1", "--kv-offloading-size has nothing"),
        ("--no-enable-prefix-caching --cache-ram 1G", "--cache-ram has nothing"),
        ("--cache-disk 1G", "needs --cache-dir"),
        ("-tp 2 -dcp 3", "must divide"),
        ("--device cuda --dtype float32", "--device cpu"),
    ],
)
def test_what_is_wrong_for_any_model_gives_status_2(show, serve, tmp_path, line, message):
    result = show(tmp_path, *shlex.split(line))
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    with pytest.raises(StartError) as raised:
        serve(tmp_path, *shlex.split(line))
    assert (raised.value.status, str(raised.value)) == (2, result.stderr)


def test_a_template_may_come_through_a_pipe(serve, tiny_model):
    launcher = ("bash", "-c", """exec "$@" --chat-template <(printf '{{ "abc" }}')""", "bash")
    server = serve(tiny_model(), *SMALL, launcher=launcher)
    tokens = server.post("/tokenize", {"messages": [{"role": "user", "content": "x"}]}).json()
    assert server.post("/detokenize", {"tokens": tokens["tokens"]}).json()["prompt"] == "abc"


def test_flags_of_vllms_front_get_a_notice(serve, tiny_model):
    line = """--structured-outputs-config.backend xgrammar --max-logprobs 100 --root-path /llm
        --stream-interval 4 --max-num-partial-prefills 2 --disable-fastapi-docs"""
    server = serve(tiny_model(), *SMALL, *line.split())
    assert re.findall(r"^warning: ignoring (.*?): ", server.log, re.MULTILINE) == [
        "--structured-outputs-config",
        "--max-logprobs 100",
        "--root-path",
        "--stream-interval 4",
        "--max-num-partial-prefills",
    ]


def test_ping_is_health(serve, tiny_model):
    server = serve(tiny_model(), *SMALL, "--api-key", "k")
    for reply in (server.get("/ping"), server.client.post("/ping"), server.post("/ping", {})):
        assert (reply.status_code, reply.content) == (200, b"")
    assert server.client.put("/ping").headers["Allow"] == "GET, HEAD, POST"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-tp 4 -tp=1", {"tensor-parallel-size": "1"}),
        ("-q nvfp4 -q modelopt_mixed", {"quantization": "modelopt_mixed"}),
        ("--no_async_scheduling", {"# async-scheduling": "false"}),
        ("--allow-credentials --no-allow-credentials", {"allow-credentials": "false"}),
        ("--max-num-p 64", {"max-num-prefill-tokens-per-step": "64"}),
        ("--max-lo 3", {"# max-log-len": "3"}),
        ("--gpu-memory-util 0.5", {"gpu-memory-utilization": "0.5"}),
        (
            "-O3 -cc.mode=a_b",
            {"# optimization-level": "3", "# compilation-config": '{"mode":"a_b"}'},
        ),
        (
            "--speculative_config.a.b_c 8K -sc.a.d=null -sc.e true -sc.f '\"1\"' -sc.g -0.5",
            {"speculative-config": '{"a":{"b_c":8192,"d":null},"e":true,"f":"1","g":-0.5}'},
        ),
        (
            '-sc \'{"a": ["x"]}\' -sc.a+ y,z -sc.b+ w',
            {"speculative-config": '{"a":["x","y","z"],"b":["w"]}'},
        ),
        ('--allowed-methods \'["GET", "POST"]\'', {"allowed-methods": "[GET, POST]"}),
    ],
)
def test_spellings(show, line, expected):
    assert values(show(*shlex.split(line), "m")) == expected | {"model": "m"}


def test_each_value_has_its_origin(show, config):
    path = config("model: a\nport: 1\nhost: h\nserved-model-name: [x, y]\n")
    environment = {"VLLM_API_KEY": "s3cret"}
    assert settings(show("--config", path, env=environment)) == {
        "model": ("a", f"{path}, line 1"),
        "port": ("1", f"{path}, line 2"),
        "host": ("h", f"{path}, line 3"),
        "served-model-name": ("[x, y]", f"{path}, line 4"),
        "api-key": ("!masked", "VLLM_API_KEY"),
    }
    line = ("b", "--port", 2, "--config", path, "--served-model-name", "z", "--api-key", "k")
    assert settings(show(*line, env=environment)) == {
        "model": ("b", "command line"),
        "port": ("2", "command line"),
        "host": ("h", f"{path}, line 3"),
        "served-model-name": ("[z]", "command line"),
        "api-key": ("!masked", "command line"),
    }


def test_printing_hides_secrets_and_touches_nothing(show, config, tmp_path):
    path = config("api-key: [s3cret]\nkv-transfer-config: {url: 'redis://u:s3cret@cache'}")
    folders = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    line = ("no/model", "--config", path, "--device", "cuda", "--cache-dir", tmp_path / "cache")
    result = show(*line, env=folders)
    assert values(result)["# kv-transfer-config"] == "!masked"
    assert "s3cret" not in result.stdout + result.stderr
    assert list(tmp_path.iterdir()) == [path]
    assert "a tag such as !masked" in show("--config", config(result.stdout)).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("'--api-key s3cret'", "--api-key is in one piece with its value"),
        ("--served-model-name x '--api-key s3cret'", "--api-key is in one piece"),
        ("--api-key:s3cret", "--api-key is in one piece"),
        ("--api-key=a s3cret", "unexpected argument after --api-key"),
        ("--api-key a -s3cret", "unexpected argument after --api-key"),
        ("--api-key a --prot 1", "did you mean --port?"),
        ("--api-key a -q x", "--quantization takes"),
        ("""--hf-overrides '{"token": "s3cret"'""", "takes a JSON object"),
        ("--hf-overrides {api_key:s3cret}", "takes a JSON object"),
    ],
)
def test_a_slip_beside_a_secret_is_refused_without_showing_it(show, line, message):
    result = show("m", *shlex.split(line))
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "s3cret" not in result.stderr


def test_json_that_may_hold_a_secret_is_masked(show):
    line = """--additional-config '{"a": {"HF_TOKEN": "s3cret"}}' -sc.model https://u:s3cret@h/m
        --default-chat-template-kwargs.api_key s3cret --hf-overrides.num_key_value_heads 2
        --override-generation-config.max_new_tokens 3 --chat-template '-- {a b'"""
    assert values(show("m", *shlex.split(line))) == {
        "model": "m",
        "# additional-config": "!masked",
        "speculative-config": "!masked",
        "default-chat-template-kwargs": "!masked",
        "hf-overrides": '{"num_key_value_heads":2}',
        "override-generation-config": '{"max_new_tokens":3}',
        "chat-template": '"-- {a b"',
    }


def test_what_is_printed_can_be_read_back(show, config):
    names = ("--served-model-name", "null", "no", "0012", "a: b #c", 'é"\\\n', "[x]", "-")
    first = show("m", *shlex.split(COMMON + GLM), *names, "--allowed-origins", "*")
    kept = {name: value for name, value in values(first).items() if not name.startswith("#")}
    assert kept.items() <= values(show("--config", config(first.stdout))).items()
    assert {"served-model-name", "override-generation-config"} <= kept.keys()


def test_a_file_is_read_as_vllm_reads_it(show, config):
    text = """\
        ---
        model: m  # a comment
        revision: 0123e4
        served_model_name: 3.10
        max-model-len: 262_144
        max-num-seqs: &few 4
        max-parallel-prefills: *few
        threads:
        enable-prefix-caching: no
        allow-credentials: True
        allowed-origins: '["https://a.example"]'
        allowed-methods:
          - GET
        chat-template: |
          a{
          b
        override-generation-config: '{"top_k": 3}'
        override-generation-config.top_p: .5
        default-chat-template-kwargs:
          a: off
          b: "off"
          c: [1, 1.50, ~, x]
    """
    text = "\ufeff" + re.sub(r"^ {8}", "", text, flags=re.MULTILINE).replace("\n", "\r\n")
    assert values(show("--config", config(text))) == {
        "model": "m",
        "revision": "0123e4",
        "served-model-name": "[3.10]",
        "max-model-len": "262144",
        "max-num-seqs": "4",
        "max-parallel-prefills": "4",
        "no-enable-prefix-caching": "true",
        "allow-credentials": "true",
        "allowed-origins": '["https://a.example"]',
        "allowed-methods": "[GET]",
        "chat-template": r'"a{\nb\n"',
        "override-generation-config": '{"top_k":3,"top_p":0.5}',
        "default-chat-template-kwargs": '{"a":false,"b":"off","c":[1,1.50,null,"x"]}',
    }


SWELLING = "".join(f"\n  a{i + 1}: &a{i + 1} [*a{i}, *a{i}]" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("host: h\nprot: 1", "line 2: unknown flag --prot; did you mean --port?"),
        ("\n\nport: x", "line 3: --port takes a whole number"),
        ("pipeline-parallel-size: 2", "line 1: --pipeline-parallel-size 2 is not supported"),
        ("port: [1, 2]", "--port: expected one value"),
        ("allow-credentials: maybe", "takes true or false"),
        ("api-key:", "--api-key needs a value"),
        ("api-key: []", "--api-key needs a value"),
        ('api-key: "a\\0b"', "NUL"),
        ("api-key: !s3cret", "put it in quotes"),
        ("api-key=s3cret: x", "--api-key is in one piece"),
        pytest.param("hf-overrides: " + "[" * 200_000, "at most 128 deep", id="depth"),
        ("config: other.yaml", "cannot name another"),
        ("--port 1", "must hold lines such as"),
        ("port: 1\n\thost: h", "spaces, not tabs"),
        ("port:\xa01\nhost: h", "no-break space"),
        (b"port: 1\nhost: \xe9\n", "invalid YAML at line 2"),
        ("port: 1\n---\nport: 2", "a second document begins at line 2"),
        ("port: 1".encode("utf-16"), "UTF-16"),
        ("speculative-config: &a {b: *a}", "too deep or too large"),
        pytest.param("speculative-config:\n  a0: &a0 x" + SWELLING, "too large", id="aliases"),
    ],
)
def test_a_wrong_file(show, config, text, message):
    path = config(text)
    result = show("m", "--config", path)
    assert (result.returncode, result.stdout) == (2, "")
    assert str(path) in result.stderr and message in result.stderr
    assert "s3cret" not in result.stderr.replace(str(path), "")


def test_a_key_from_a_file_guards_the_server(serve, tiny_model, config):
    path = config("api-key: 0012\nport: 1\n")
    server = serve(tiny_model(), *SMALL, "--config", path, env=os.environ | {"VLLM_API_KEY": "old"})
    statuses = [
        server.get("/version", headers={"x-api-key": k}).status_code for k in ("0012", "old")
    ]
    assert statuses == [200, 401]


def test_where_sampling_defaults_come_from(serve, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 5}')
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 7}')

    def defaults_of(*flags):
        """Whether it is greedy, and the longest answer."""
        server = serve(model, *SMALL, "--max-model-len", 64, *flags)
        first, second = (
            server.chat("Hi", seed=seed, ignore_eos=True, return_token_ids=True) for seed in (1, 2)
        )
        tokens = first["choices"][0]["token_ids"]
        length = "all" if first["usage"]["total_tokens"] == 64 else len(tokens)
        return tokens == second["choices"][0]["token_ids"], length

    override = "--override-generation-config"
    assert defaults_of("--generation-config", "auto") == (True, 5)
    assert defaults_of("--generation-config", "vllm") == (False, "all")
    assert defaults_of("--generation-config", tmp_path) == (False, 7)
    assert defaults_of(override, '{"temperature": 5}') == (False, 5)
    assert defaults_of("--generation-config", "vllm", f"{override}.top_k", 1) == (True, "all")

    assert "ignoring seed in" in serve(model, *SMALL, f"{override}.seed", 1).log
    assert f"{override}: top_p must be" in refusal(serve, model, f"{override}.top_p", 2)
    assert "auto, vllm or a folder" in refusal(serve, model, "--generation-config", "vlm")


@pytest.mark.parametrize("forced", [False, True])
def test_usage_and_request_ids(serve, tiny_model, forced):
    flags = ["--enable-force-include-usage", "--enable-request-id-headers"] if forced else []
    server = serve(tiny_model(), *SMALL, *flags)
    body = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
    chunks = list(server.stream("/v1/completions", body))
    counts = [(chunk.get("usage") or {}).get("completion_tokens") for chunk in chunks]
    assert counts == ([1, 2, 2] if forced else [None, None])

    def id_for(given):
        reply = server.post("/v1/completions", body, headers={"X-Request-Id": given})
        assert reply.headers["Request-Id"] in json.loads(reply.text)["id"]
        return reply.headers["X-Request-Id"]

    assert (id_for("trace-7") == "trace-7") == forced
    for odd in ["x" * 257, "é".encode(), ""]:
        assert re.fullmatch("[0-9a-f]{32}", id_for(odd))
    assert "trace-7" not in server.log
