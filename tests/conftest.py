"""Fixtures for all tests. They import no torch, so a test that needs none starts quickly."""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from support.drafters import Case, write_case
from support.server import Server
from support.tiny import write_tiny_model
from support.trained import trained_folder, write_slice


@pytest.fixture(scope="session")
def build_dir() -> Path:
    return Path(os.environ.get("NYBBLE_BUILD") or Path(__file__).parent.parent / "build").resolve()


@pytest.fixture(scope="session")
def nybble(build_dir: Path) -> Path:
    binary = build_dir / "nybble"
    if not binary.is_file():
        pytest.fail(f"{binary} is missing: run make, or set NYBBLE_BUILD to the build's folder")
    return binary


@pytest.fixture(scope="session")
def real_model() -> Path:
    """The folder of a small trained chat model."""
    return trained_folder()


@pytest.fixture(scope="session")
def real_slice(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Its first layers and tokens. A machine with no network names a copy in NYBBLE_TEST_SLICE."""
    if given := os.environ.get("NYBBLE_TEST_SLICE"):
        return Path(given).resolve()
    return write_slice(trained_folder(), tmp_path_factory.mktemp("slice"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """tiny_model(family, tokenizer=True, seed=0, **config) gives a folder.

    Tests share the folders, so copy one before changing it.
    """
    folders: dict[str, Path] = {}

    def make(family: str = "llama", **options: Any) -> Path:
        key = repr((family, sorted(options.items())))
        if key not in folders:
            folders[key] = write_tiny_model(tmp_path_factory.mktemp(family), family, **options)
        return folders[key]

    return make


@pytest.fixture(scope="session")
def case_of(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Case]:
    """case_of(name) gives a tiny model with a drafter. Tests share those folders too."""
    cases: dict[str, Case] = {}

    def write(name: str) -> Case:
        if name not in cases:
            cases[name] = write_case(name, tmp_path_factory.mktemp(name))
        return cases[name]

    return write


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The folder of a tiny chat model with a vision tower."""
    from support.seeing import write_seeing_model

    return write_seeing_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def serve(nybble: Path) -> Iterator[Callable[..., Server]]:
    """serve(model, *flags) gives a Server until the test ends, or raises StartError."""
    with ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(
            Server(nybble, *arguments, **options)
        )


@pytest.fixture(scope="session")
def mpirun(build_dir: Path) -> Callable[[int], list[object]]:
    """mpirun(processes) gives a Server's launcher."""
    if not shutil.which("mpirun") or not (build_dir / "nybble-mpi.so").exists():
        pytest.skip("there is no MPI")
    for_open_mpi = [
        "OMPI_ALLOW_RUN_AS_ROOT=1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
        "OMPI_MCA_rmaps_base_oversubscribe=1",
        "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
    ]
    return lambda processes: ["env", *for_open_mpi, "mpirun", "-n", processes]


@pytest.fixture(scope="session")
def nccl() -> None:
    try:
        ctypes.CDLL("libnccl.so.2")
    except OSError:
        pytest.skip("there is no NCCL")


@pytest.fixture(scope="session")
def has_gpu(nybble: Path, tiny_model: Callable[..., Path]) -> bool:
    """`auto` takes the CPU only where there is no GPU. One that is broken fails the test."""
    with Server(
        nybble, tiny_model(), "--device", "auto", "--kv-cache-memory-bytes", 2**24
    ) as server:
        return "CPU (" not in server.log


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> str:
    """Each value for --device."""
    if request.param == "cuda" and not request.getfixturevalue("has_gpu"):
        pytest.skip("nybble finds no GPU")
    return str(request.param)
