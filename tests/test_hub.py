"""Resolving a model's name to a folder, against a mock hub."""

import fcntl
import json
import random
import resource
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.mock_hub import MODEL, MockHub, hash_of

WEIGHTS = "model.safetensors"
SIZE = 200_000
NEEDED = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"",
    "mask_embedding.pt": b"a drafter's",
    WEIGHTS: random.Random(0).randbytes(SIZE),
}
UNNEEDED = {
    "README.md": b"hello",
    "vocab.json": b"{}",
    "pytorch_model.bin": b"pickle",
    "consolidated.safetensors": b"a copy",
    "original/model.safetensors": b"another copy",
    "onnx/config.json": b"[]",
}
WEIGHTS_HASH = hash_of(WEIGHTS, NEEDED[WEIGHTS])


def contents(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@dataclass
class User:
    """Runs the driver with a home of its own, and an environment that knows only the mock hub."""

    driver: Path
    home: Path
    hub: MockHub
    log: str = ""

    @property
    def cache(self) -> Path:
        return self.home / ".cache/huggingface/hub"

    @property
    def store(self) -> Path:
        return self.cache / "models--acme--tiny"

    def environment(self, **variables) -> dict[str, str]:
        return {"HOME": str(self.home), "HF_ENDPOINT": self.hub.url + "/"} | variables

    def start(self, *flags, model=MODEL, prepare=None, **variables) -> subprocess.Popen:
        return subprocess.Popen(
            [self.driver, model, *flags],
            env=self.environment(**variables),
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=prepare,
        )

    def resolve(self, *flags, **options) -> Path:
        process = self.start(*flags, **options)
        output, self.log = process.communicate()
        assert process.returncode == 0, self.log
        return Path(output.strip())

    def error(self, *flags, **options) -> str:
        process = self.start(*flags, **options)
        _, self.log = process.communicate()
        last_line = self.log.splitlines()[-1]
        assert process.returncode == 1 and last_line.startswith("error "), self.log
        return last_line

    def leave_partial(self, content: bytes) -> None:
        (self.store / "blobs").mkdir(parents=True)
        (self.store / f"blobs/{WEIGHTS_HASH}.incomplete").write_bytes(content)


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish(NEEDED | UNNEEDED)
    yield hub
    hub.stop()


@pytest.fixture
def user(build_dir, tmp_path, hub):
    return User(build_dir / "tests/resolve_model", tmp_path, hub)


def weight_ranges(hub):
    return [seen.range for seen in hub.downloads() if seen.path.endswith(WEIGHTS)]


def test_downloads_only_what_is_needed_and_only_once(user, hub):
    folder = user.resolve()
    assert folder == user.store / "snapshots" / hub.refs["main"]
    assert contents(folder) == NEEDED
    progress = [line for line in user.log.splitlines() if line.endswith(f" {SIZE}")]
    assert progress.index(f"progress {SIZE} {SIZE}") == len(progress) - 1
    hub.seen.clear()
    assert user.resolve() == folder
    assert len(hub.seen) == 1


def test_dummy_weights_need_no_download(user):
    assert set(contents(user.resolve("--skip-weights"))) == set(NEEDED) - {WEIGHTS}
    user.resolve("--skip-weights", HF_HUB_OFFLINE="1")
    assert "unset HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="1")
    assert contents(user.resolve()) == NEEDED


def test_a_copy_gains_the_image_processors_configs(user, hub):
    configs = {"preprocessor_config.json": b"{ }", "processor_config.json": b"{  }"}
    hub.publish(NEEDED | configs)
    folder = user.resolve()
    for name in configs:
        (folder / name).unlink()
    assert contents(user.resolve(HF_HUB_OFFLINE="1")) == NEEDED
    assert contents(user.resolve()) == NEEDED | configs


def test_a_drafters_subfolder_comes_only_when_it_is_asked_for(user, hub):
    assert contents(user.resolve("--subfolder", "dflash")) == NEEDED
    names = ["config.json", "mask_embedding.pt", "dflash_draft_model.safetensors"]
    drafter = {f"dflash/{name}": name.encode() for name in names}
    hub.publish(NEEDED | UNNEEDED | drafter | {"dflash/dflash.py": b"code"})
    assert contents(user.resolve()) == NEEDED
    light = contents(user.resolve("--subfolder", "dflash", "--skip-weights"))
    assert set(drafter) - set(light) == {"dflash/dflash_draft_model.safetensors"}
    assert contents(user.resolve("--subfolder", "dflash")) == NEEDED | drafter


def test_the_index_names_the_shards(user, hub):
    shards = {"part 1#.safetensors": b"one", "more/2.safetensors": b"two"}
    index = {"weight_map": {f"tensor{i}": name for i, name in enumerate(shards)}}
    files = {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()}
    hub.publish(files | shards | {"consolidated.safetensors": b"a copy"})
    folder = user.resolve()
    assert contents(folder) == files | shards
    (folder / "more/2.safetensors").resolve().unlink()
    assert "complete copy" in user.error(HF_HUB_OFFLINE="1")
    assert contents(user.resolve()) == files | shards


def test_revisions(user, hub):
    first = user.resolve()
    changed = NEEDED | {"config.json": b"{}"}
    commit = hub.publish(changed, "refs/pr/1")
    for revision in ("refs/pr/1", commit):
        assert contents(user.resolve("--revision", revision)) == changed
        assert contents(user.resolve("--revision", revision, HF_HUB_OFFLINE="true")) == changed
    assert user.resolve() == first
    hub.refs["main"] = commit
    assert user.resolve().name == user.resolve(HF_HUB_OFFLINE="1").name == commit
    assert weight_ranges(hub) == [None]
    assert "check --revision" in user.error("--revision", "v9")
    assert "is not a branch" in user.error("--revision", "../../x")


def test_the_cache_is_shared_with_huggingface_hub(user, hub):
    def evaluate(expression):
        program = (
            f"from huggingface_hub import hf_hub_download, scan_cache_dir; print({expression})"
        )
        environment = user.environment(HF_HUB_DISABLE_TELEMETRY="1")
        return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    theirs = evaluate(f"hf_hub_download({MODEL!r}, {WEIGHTS!r})")
    folder = user.resolve()
    assert theirs == f"{folder}/{WEIGHTS}\n"
    assert weight_ranges(hub) == [None]
    seen = evaluate(
        f"hf_hub_download({MODEL!r}, 'config.json', local_files_only=True),"
        "[(repo.nb_files, *repo.refs) for repo in scan_cache_dir().repos]"
    )
    assert seen == f"{folder}/config.json [({len(NEEDED)}, 'main')]\n"


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "~/c"}, "c"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_where_the_cache_is(user, variables, cache):
    assert user.resolve(**variables).parents[2] == user.home / cache


def test_the_token_goes_to_the_hub_alone(user, hub):
    hub.token = "hf_secret"
    assert "set HF_TOKEN" in user.error()
    assert "is valid" in user.error(HF_TOKEN="hf_wrong")
    assert "hf_wrong" not in user.log
    assert "one token" in user.error(HF_TOKEN="hf_secret\r\nX-Other: 1")
    user.cache.parent.mkdir(parents=True)
    (user.cache.parent / "token").write_text("hf_secret\n")
    assert contents(user.resolve(model="old/name")) == NEEDED
    sent = {Path(seen.path).name: seen.authorization for seen in hub.downloads()}
    assert sent["config.json"] == "Bearer hf_secret"
    assert sent[WEIGHTS] is None


def test_a_gated_model(user, hub):
    hub.token, hub.gated = "hf_secret", True
    assert "accept its terms" in user.error()
    assert contents(user.resolve(HF_TOKEN="hf_secret")) == NEEDED


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["drop", "drop"], [None, "bytes=100000-", "bytes=150000-"]),
        (["drop", "no-range"], [None, "bytes=100000-"]),
        (["stall"], [None, "bytes=100000-"]),
        ([503, 429], [None, None, None]),
    ],
)
def test_recovers_from_a_bad_network(user, hub, faults, ranges):
    hub.faults[WEIGHTS] = list(faults)
    assert contents(user.resolve(HF_HUB_DOWNLOAD_TIMEOUT="2")) == NEEDED
    assert weight_ranges(hub) == ranges


@pytest.mark.parametrize(
    ("partial", "ranges"),
    [
        (NEEDED[WEIGHTS][:999], ["bytes=999-"]),
        (NEEDED[WEIGHTS], []),
        (b"wrong", ["bytes=5-", None]),
        (NEEDED[WEIGHTS] + b"more", [None]),
    ],
    ids=["begun", "whole", "damaged", "too long"],
)
def test_resumes_an_earlier_run(user, hub, partial, ranges):
    user.leave_partial(partial)
    assert contents(user.resolve()) == NEEDED
    assert weight_ranges(hub) == ranges


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        (WEIGHTS, "corrupt", f"{WEIGHTS} arrived damaged"),
        ("tokenizer.json", "corrupt", "tokenizer.json arrived damaged"),
        (WEIGHTS, "overlong", "more than the file's"),
        (WEIGHTS, 404, f"cannot download {WEIGHTS}: the hub answered with status 404"),
        ("listing", "html", "not a list of files"),
        ("listing", 403, "status 403"),
    ],
)
def test_a_failed_download_leaves_nothing_that_looks_complete(user, hub, name, fault, message):
    hub.faults[name] = [fault]
    assert message in user.error()
    assert "complete copy" in user.error("--revision", hub.refs["main"], HF_HUB_OFFLINE="1")
    assert contents(user.resolve()) == NEEDED


def test_a_full_disk(user, hub):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert "make room and run again" in user.error(prepare=limit_files)
    hub.overrides = {"X-Linked-Size": "9" * 14}
    assert "needs 100000.0 GB" in user.error()
    hub.overrides = {}
    assert contents(user.resolve()) == NEEDED
    assert weight_ranges(hub) == [None, "bytes=50000-"]


def test_an_unwritable_cache(user):
    (user.home / "file").touch()
    assert "set HF_HOME" in user.error(HF_HOME="~/file")


def test_names_from_the_hub_stay_inside_the_cache(user, hub):
    hub.overrides = {"X-Linked-Etag": '"../../../../escaped"'}
    assert "no hash and size" in user.error()
    hub.overrides = {"Location": f"file://{user.home}/escaped"}
    assert "unsafe address" in user.error()
    hub.overrides = {"Location": f"/{MODEL}/resolve/main/{WEIGHTS}"}
    assert "in a loop" in user.error()
    hub.overrides = {}

    outside = "../../../../escaped.safetensors"
    index = json.dumps({"weight_map": {"a": outside}}).encode()
    hub.publish({"config.json": b"{}", "model.safetensors.index.json": index, outside: b"x"})
    assert "inside the model's folder" in user.error()
    hub.commits["../../../escaped"] = NEEDED
    hub.refs["main"] = "../../../escaped"
    assert "not a list of files" in user.error()
    assert not list(user.home.rglob("escaped*"))


def test_waits_for_another_downloader(user, hub):
    locks = user.cache / ".locks" / user.store.name
    locks.mkdir(parents=True)
    with (locks / f"{WEIGHTS_HASH}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = user.start()
        assert any("Waiting for another program" in line for line in process.stderr)
        (user.store / "blobs" / WEIGHTS_HASH).write_bytes(NEEDED[WEIGHTS])
    output, _ = process.communicate()
    assert contents(Path(output.strip())) == NEEDED
    assert weight_ranges(hub) == []


@pytest.mark.parametrize("fault", [503, 401, "stall"])
def test_a_cached_copy_starts_after_one_try(user, hub, fault):
    folder = user.resolve()
    hub.seen.clear()
    hub.faults["listing"] = [fault]
    assert user.resolve(HF_HUB_DOWNLOAD_TIMEOUT="3600") == folder
    assert "Using the cached copy" in user.log
    assert len(hub.seen) == 1


def test_a_hub_that_is_down(user, hub):
    hub.faults["listing"] = ["drop", 503, 503]
    assert "status 503" in user.error()
    hub.seen.clear()
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="1")
    assert not hub.seen


def test_a_model_without_usable_files(user, hub):
    hub.publish({"model-q4.gguf": b"x"})
    assert "no config.json" in user.error()
    hub.publish({"config.json": b"{}", "pytorch_model.bin": b"x", "tokenizer.model": b"y"})
    assert "PyTorch pickle" in user.error()
    assert set(contents(user.resolve("--skip-weights"))) == {"config.json", "tokenizer.model"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("x.gguf", "GGUF"), ("adapter_model.safetensors", "a LoRA"), ("x.pth", "a PyTorch pickle")],
)
def test_local_weights_in_another_form_are_named(user, name, kind):
    (user.home / "local").mkdir()
    (user.home / "local" / name).touch()
    assert f"{name} is {kind}" in user.error(model="local")
    assert f"{name} is {kind}" in user.error(model=f"local/{name}")
    (user.home / "local/config.json").touch()
    assert user.resolve(model="local") == Path("local")


def test_local_paths(user, hub):
    (user.home / MODEL).mkdir(parents=True)
    (user.home / "model.safetensors").touch()
    assert user.resolve() == Path(MODEL)
    assert "is a file" in user.error(model="model.safetensors")
    for path in ("./tiny", f"{user.home}/tiny", "a/b/c", "../tiny", "~/tiny", "a b", "a--b", ""):
        assert f'there is no folder "{path}"' in user.error(model=path)
    assert not hub.seen
    assert "no such folder, and the hub does not show" in user.error(model="acme/tinny")
