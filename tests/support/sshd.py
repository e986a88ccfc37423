"""A real OpenSSH server on loopback, which plays the hosts alpha and beta."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from commands import free_port, wait_for

SSHD = shutil.which("sshd", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


def missing():
    if not (SSHD and shutil.which("ssh") and shutil.which("ssh-keygen")):
        return "there is no sshd: install openssh-server"
    if os.geteuid() == 0 and not Path("/run/sshd").is_dir():
        return "sshd needs the folder /run/sshd when root starts it"
    return None


@contextlib.contextmanager
def serve(folder, prefix=(), address="127.0.0.1"):
    """Yields the server's port. All servers in one folder share their keys."""
    for key in ("host_key", "user_key"):
        if not (folder / key).exists():
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
    port = free_port()
    log = folder / f"sshd-{address}-{port}.log"
    log.touch()
    settings = dict(
        ListenAddress=f"{address}:{port}",
        HostKey=f'"{folder}/host_key"',
        AuthorizedKeysFile=f'"{folder}/user_key.pub"',
        SetEnv=f'"HOME={folder}"',  # Keeps the user's shell profile out.
        PidFile="none",
        StrictModes="no",
        PasswordAuthentication="no",
        KbdInteractiveAuthentication="no",
    )
    options = [f"-o{name}={value}" for name, value in settings.items()]
    with subprocess.Popen([*prefix, SSHD, "-D", "-f", os.devnull, "-E", log, *options]) as server:
        try:
            wait_for(lambda: "listening" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield port
        finally:
            server.terminate()


def client_options(folder, hosts):
    """The options that make `zeropp` know these aliases, each for an address and a port."""
    config = folder / f"ssh_config-{os.urandom(4).hex()}"
    known = folder / "known_hosts"
    known.write_text(f"test {(folder / 'host_key.pub').read_text()}")
    config.write_text(
        "".join(f"Host {name}\nHostName {at}\nPort {port}\n" for name, (at, port) in hosts.items())
        + f'Host *\nIdentityFile "{folder}/user_key"\nIdentitiesOnly yes\nHostKeyAlias test\n'
        + f'UserKnownHostsFile "{known}"\nKexAlgorithms curve25519-sha256\n'
    )
    return [f"--ssh_args=-F {shlex.quote(str(config))}"]


@contextlib.contextmanager
def silent_port():
    """A port that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
