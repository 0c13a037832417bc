"""What `make install` and `make deb` give. Nothing is installed on the machine itself."""

import os
import pty
import re
import select
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support.server import Server

SOURCE = Path(__file__).parent.parent
UNIT = "lib/systemd/system/nybble.service"


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def assignments(path):
    return dict(re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE))


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    output("cmake", "--install", build_dir, "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def package(build_dir, tmp_path_factory):
    """The .deb, unpacked, with its control files in DEBIAN."""
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("a .deb needs dpkg-dev")
    folder = tmp_path_factory.mktemp("package")
    # Compressing would take longer than all the rest.
    settings = os.environ | {"DPKG_DEB_COMPRESSOR_TYPE": "none"}
    output(SOURCE / "scripts" / "make-deb", build_dir, folder, env=settings)
    [archive] = folder.glob("nybble_*.deb")
    output("dpkg-deb", "--raw-extract", archive, folder / "root")
    return folder / "root"


def test_a_program_builds_against_the_installed_library(prefix, tiny_model, tmp_path):
    [description] = prefix.rglob("nybble.pc")
    flags = output("pkg-config", "--cflags", "--libs", description).split()
    output("cc", SOURCE / "tests/drivers/library_user.c", *flags, "-o", tmp_path / "user")
    libraries = {"LD_LIBRARY_PATH": str(description.parent.parent)}
    assert subprocess.check_output([tmp_path / "user", tiny_model()], env=libraries)


def test_the_package_has_all_that_is_installed(prefix, package):
    packed = {name.removesuffix(".gz") for name in files_in(package / "usr")}
    assert "share/zsh/vendor-completions/_nybble" in packed
    packed = {name.replace("vendor-completions", "site-functions") for name in packed}
    assert packed == files_in(prefix) | {"share/doc/nybble/copyright"}
    assert {"bin/nybble", "include/nybble.h", UNIT, "lib/sysusers.d/nybble.conf"} <= packed


def test_the_package_names_what_it_needs(package, nybble):
    control = (package / "DEBIAN/control").read_text()
    fields = dict(re.findall(r"^([\w-]+): (.*)$", control, re.MULTILINE))
    needs = {entry.split()[0] for entry in fields["Depends"].split(",")}
    assert {"libc6", "libcurl4", "ca-certificates"} <= needs
    assert fields["Version"] in output(nybble, "--version").split()


def test_the_settings_are_private_and_outlive_an_upgrade(package):
    settings = assignments(package / "usr" / UNIT)["EnvironmentFile"]
    assert (package / "DEBIAN/conffiles").read_text().split() == [settings]
    assert (package / settings.lstrip("/")).stat().st_mode & 0o777 == 0o600


def test_the_packaged_program_serves_with_the_packaged_flags(package, tiny_model, tmp_path):
    [flags] = shlex.split(assignments(package / "etc/default/nybble")["NYBBLE_FLAGS"])
    cache = "/var/cache/" + assignments(package / "usr" / UNIT)["CacheDirectory"]
    assert cache in flags.split()
    flags = [*flags.replace(cache, str(tmp_path)).split(), "--kv-cache-memory-bytes", "16M"]
    with Server(package / "usr/bin/nybble", tiny_model(), *flags, "--cache-ram", "16M") as server:
        assert server.complete("Hello", max_tokens=3, ignore_eos=True)["usage"]["total_tokens"] > 3
        assert server.stop() == 0


def test_the_package_runs_under_mpirun_but_needs_no_mpi(package, mpirun, tiny_model):
    fields = re.findall(r"^(\w+): .*mpi", (package / "DEBIAN/control").read_text(), re.MULTILINE)
    assert "Depends" not in fields
    flags = ["-tp", 2, "--device", "cpu", "--kv-cache-memory-bytes", "16M"]
    with Server(package / "usr/bin/nybble", tiny_model(), *flags, launcher=mpirun(2)) as server:
        assert server.complete("Hello", max_tokens=3, ignore_eos=True)["usage"]["total_tokens"] > 3


def test_systemd_accepts_the_unit(prefix, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("there is no systemd")
    unit = tmp_path / "nybble.service"
    unit.write_text((prefix / UNIT).read_text().replace("ExecStart=", f"ExecStart={prefix}/bin/"))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A misspelt setting is only a warning.
    assert (result.returncode, "nybble.service" in result.stderr) == (0, False), result.stderr


def flags_in_help(nybble, command):
    text = output(nybble, command, "--help")
    return set(re.findall(r"^  (?:-\w+, )?(--[\w-]+)", text, re.MULTILINE))


def commands_of(nybble):
    return set(re.findall(r"^  (\w+) ", output(nybble, "--help"), re.MULTILINE))


def test_the_man_page_has_every_flag(prefix, nybble):
    page = prefix / "share/man/man1/nybble.1"
    listed = set(re.findall(r"--[\w-]+", page.read_text().replace("\\-", "-")))
    for command in commands_of(nybble):
        assert flags_in_help(nybble, command) <= listed
    if shutil.which("groff"):
        result = subprocess.run(["groff", "-man", "-ww", "-Tutf8", "-z", page], capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")


def test_the_man_page_and_the_guide_list_the_same_flags_of_vllm(prefix):
    page = (prefix / "share/man/man1/nybble.1").read_text().replace("\\-", "-")
    section = page.split(".SH OTHER FLAGS OF VLLM")[1].split(".SH")[0]
    in_page = {"Ignored": set(), "Refused": set()}
    for flags, fate in re.findall(r"^(.*)\n(Ignored|Refused):", section, re.MULTILINE):
        in_page[fate] |= set(re.findall(r"--[\w-]+", flags))
    guide = (SOURCE / "docs/from-vllm.md").read_text()
    for fate, flags in in_page.items():
        table = guide.split(f"### {fate}")[1].split("\n#")[0]
        cells = " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
        assert flags and set(re.findall(r"`(--[\w-]+)", cells.replace("--no-", "--"))) == flags


def type_into(shell, setup, line, folder):
    """Types the line at a terminal, and gives the words that the shell then lists."""
    ours, theirs = pty.openpty()
    settings = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "dumb", "COLUMNS": "500"}
    ends = {"stdin": theirs, "stdout": theirs, "stderr": theirs}

    def read_until(mark):
        text = b""
        while mark not in text:
            assert select.select([ours], [], [], 60)[0], text
            text += os.read(ours, 65536)
        return text.decode()

    with subprocess.Popen(
        shell, cwd=folder, env=settings, start_new_session=True, **ends
    ) as process:
        try:
            os.write(ours, f"{setup}; PS1=RE''ADY\n".encode())
            read_until(b"READY")
            os.write(ours, f"{line}\t\x15echo BEGAN''DONE\n".encode())
            return read_until(b"BEGANDONE")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def offers(shell, prefix, line, folder):
    if shell == "fish":
        script = f"set fish_complete_path {prefix}/share/fish/vendor_completions.d; "
        settings = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "HOME": str(folder / ".home")}
        command = ["fish", "--no-config", "-c", f"{script} complete -C '{line}'"]
        rows = output(*command, cwd=folder, env=settings).splitlines()
        words = [row.split("\t")[0] for row in rows]
    elif shell == "bash":
        setup = (
            f"source {prefix}/share/bash-completion/completions/nybble; "
            "bind '\"\\t\": possible-completions'; bind 'set page-completions off'; "
            "bind 'set completion-display-width 0'"
        )
        text = type_into(["bash", "--norc", "-i"], setup, line, folder)
        words = text.split("READY")[0].splitlines()[1:]
    else:
        # Listing needs a real screen, so this has compadd say what it is given.
        setup = (
            f"fpath=({prefix}/share/zsh/site-functions $fpath); autoload compinit; compinit -uD; "
            "compadd() { local -a got; if [[ ${@[1,(i)(-|--)]} != *-[OAD]\\ * ]]; then "
            'builtin compadd -O got "$@"; print -l "" OFFER:$^got; fi; builtin compadd "$@" }'
        )
        words = re.findall(r"^OFFER:(\S+)", type_into(["zsh", "-fi"], setup, line, folder), re.M)
    return {word.strip().rstrip("/").split("=")[-1] for word in words} - {""}


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions(shell, prefix, nybble, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "my-model").mkdir()
    (tmp_path / "my-settings.yaml").touch()
    expected = {
        "nybble c": {"chat", "check", "convert"},
        "nybble serve my": {"my-model"},
        "nybble serve m --": flags_in_help(nybble, "serve") | {"--help"},
        "nybble check --": {
            "--device",
            "--threads",
            "--quick",
            "--help",
            "--tensor-parallel-size",
            "--share-gpu",
            "--disable-custom-all-reduce",
            "--distributed-timeout-seconds",
        },
        "nybble serve m --cache-writes ": {"always", "on-evict"},
        "nybble chat m --device=c": {"cpu", "cuda"},
        "nybble convert a b -q ": {"nvfp4", "mxfp4", "mxfp8"},
        "nybble serve m --api-key a b --config my": {"my-model", "my-settings.yaml"},
        "nybble serve m --cache-dir=my": {"my-model"},
        "nybble serve m --port ": set(),
    }
    assert {line: offers(shell, prefix, line, tmp_path) for line in expected} == expected
