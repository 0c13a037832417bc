"""Serves a model on two ranks that have nothing between them but a virtual cable, and prints an
answer and the bytes that crossed it. Run it in a network namespace of its own:

    unshare -rn python -m support.two_hosts NYBBLE MODEL PROMPT_AS_JSON FLAGS...
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.server import Server
from support.sockets import wait_for

# Both ranks are on one machine, where MPI would rather share memory.
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "cable"}


def lay_cable(far_pid: int, inside_far: list[str]) -> None:
    wait_for(lambda: os.readlink(f"/proc/{far_pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    link = f"ip link add name cable type veth peer name cable netns {far_pid}"
    subprocess.run(link.split(), check=True)
    for inside, address in [([], "10.0.0.1/24"), (inside_far, "10.0.0.2/24")]:
        for command in [f"address add {address} dev cable", "link set cable up", "link set lo up"]:
            subprocess.run([*inside, "ip", *command.split()], check=True)
    # Each end may take a second to notice the other, and MPI passes over one that has not.
    for inside in [[], inside_far]:
        show = [*inside, "ip", "link", "show", "cable"]
        wait_for(lambda show=show: b"state UP" in subprocess.check_output(show))


def bytes_received() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if "cable:" in line)


def main() -> None:
    nybble, model, prompt, *flags = sys.argv[1:]
    # /sys must show each namespace its own devices, as MPI looks there for them.
    own_sysfs = ["unshare", "-m", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]
    with subprocess.Popen(["unshare", "-n", "cat"], stdin=subprocess.PIPE) as far:
        inside_far = ["nsenter", "-n", "-t", str(far.pid)]
        lay_cable(far.pid, inside_far)
        second = [":", "-n", 1, *inside_far, *own_sysfs, nybble, "serve", model, *flags]
        launcher = ["mpirun", "-n", 1, *own_sysfs]
        env = os.environ | OVER_TCP
        with Server(Path(nybble), model, *flags, *second, env=env, launcher=launcher) as server:
            before = bytes_received()
            body = server.complete(json.loads(prompt), max_tokens=4, seed=1, logprobs=1)
            print(json.dumps({"choices": body["choices"], "bytes": bytes_received() - before}))
            assert server.stop() == 0, server.log


if __name__ == "__main__":
    main()
