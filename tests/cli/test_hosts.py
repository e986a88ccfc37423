"""Hostfiles, filters and env files, seen through `launch --dry-run`."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from commands import environment, refusal
from zeropp_jax._cli.main import main
from zeropp_jax._cli.remote import hosts

HOSTFILE = "a slots=4\nme@b slots=4\nc.example slots=4\n"
ALL = {"a": "0,1,2,3", "b": "0,1,2,3", "c.example": "0,1,2,3"}

pytestmark = pytest.mark.skipif(not shutil.which("ssh"), reason="there is no ssh")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "hosts").write_text(HOSTFILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hosts, "DEFAULT_HOSTFILE", tmp_path / "default")


def dry_run(capfd, *options):
    """For each host in rank order: its shell's words, and the variables that it exports."""
    assert main(["launch", "--dry-run", *options, "train.py"]) == 0
    lines = [re.fullmatch(r"\[(.*?)\] (.*)", x) for x in capfd.readouterr().out.splitlines()]
    return {
        shell[1]: (
            shlex.split(shell[2]),
            dict(w.split("=", 1) for w in shlex.split(script[2]) if "=" in w),
        )
        for shell, script in zip(lines[::2], lines[1::2], strict=True)
    }


def slots(capfd, *options):
    plan = dry_run(capfd, "--ssh_args=-F /dev/null", *options)
    assert [variables["RANK"] for _, variables in plan.values()] == [*map(str, range(len(plan)))]
    return {name: variables["ZEROPP_SLOTS"] for name, (_, variables) in plan.items()}


@pytest.mark.parametrize(
    "data",
    [
        HOSTFILE.encode(),
        HOSTFILE.strip().encode(),
        HOSTFILE.replace("\n", "\r\n").encode(),
        HOSTFILE.replace("\n", "\r").encode(),
        HOSTFILE.encode("utf-8-sig"),
        HOSTFILE.replace("\n", "\r\n").encode("utf-16"),
        HOSTFILE.encode("utf-16-be"),
        HOSTFILE.encode("utf-32"),
        HOSTFILE.replace(" ", "\t").encode(),
        HOSTFILE.replace(" ", "\u00a0").encode(),
        f"# Grüße\n\n  \t\n{HOSTFILE}\n  # d slots=4\n".encode(),
        b"  a slots=4 max_slots=8\nme@b slots=4  # rack 2\nc.example   slots=4#last \n",
    ],
)
def test_hostfiles_read_alike(tmp_path, capfd, data):
    (tmp_path / "hosts").write_bytes(data)
    assert list(slots(capfd, "-H", "hosts").items()) == list(ALL.items())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a slots=4\n\n# b\nb\n", "line 4: 'b' is not of the form NAME slots=COUNT"),
        ("a slots=four\n", "line 1: 'a slots=four' is not of the form"),
        ("a slots=4x\n", "line 1: .* is not of the form"),
        ("a slots=-1\n", "line 1: .* is not of the form"),
        ("a slots=4 b slots=4\n", "line 1: .* is not of the form"),
        ("a slots=0\n", "line 1: slots=0 is not a count"),
        ("a slots=999999999\n", "line 1: slots=999999999 is not a count"),
        ("slots=4\n", "line 1: 'slots=4' is no host name"),
        ("a slots=4\r\nme@A slots=4\r\n", "line 2: A is on line 1 already"),
        ("-oProxyCommand=x slots=4\n", "line 1: .*'-oProxyCommand=x' starts with '-'"),
        ("me@-a slots=4\n", "starts with '-'"),
        ("a;b slots=4\n", "'a;b' is no host name"),
        ("# Nobody.\n", "lists no host"),
        ("a slots=4\nb slots=8\n", "uneven: a has 4 and b has 8"),
        ("a slots=4\nb\0 slots=4\n", r"line 2: 'b\\x00' is no host name"),
        ("a slots=4  # Gr\udcfc\udcdfe\n", "hosts is not UTF-8 text .* byte 0xfc"),
        ("localhost slots=4\nb slots=4\n", "cannot reach the first one as localhost"),
    ],
)
def test_a_bad_hostfile_gets_one_line(tmp_path, capfd, text, message):
    (tmp_path / "hosts").write_bytes(text.encode(errors="surrogateescape"))
    assert re.search(message, refusal(capfd, "launch", "--dry-run", "-H", "hosts", "train.py"))


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ("--include c.example@a", {"a": "0,1,2,3", "c.example": "0,1,2,3"}),
        ("-i a:3,0@b:1,2", {"a": "0,3", "b": "1,2"}),
        ("--include me@b:1", {"b": "1"}),
        ("--exclude a", {"b": "0,1,2,3", "c.example": "0,1,2,3"}),
        ("-e a:0@b:3@c.example:0,1,2,3", {"a": "1,2,3", "b": "0,1,2"}),
        ("--num_nodes 2 --num_gpus 1", {"a": "0", "b": "0"}),
        ("--num-nodes=1 --num-gpus=2", {"a": "0,1"}),
    ],
)
def test_filters(capfd, options, want):
    assert list(slots(capfd, "-H", "hosts", *options.split()).items()) == list(want.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hostfile nowhere", "cannot read the hostfile nowhere: No such file"),
        ("--hostfile home", "cannot read the hostfile home: Is a directory"),
        ("-H hosts --include d", "unknown host 'd': the hosts are a, b, c.example"),
        ("-H hosts --exclude a,b", "unknown host 'a,b'"),
        ("-H hosts --include=", "unknown host ''"),
        ("-H hosts --include a:4", "slot 4 is out of range: a has 4 slots"),
        ("-H hosts --exclude a:4", "slot 4 is out of range"),
        ("-H hosts --include a:-1", "'-1' is no slot"),
        ("-H hosts --include a:1,1", "slot 1 of a is named twice"),
        ("-H hosts --include a:0@a:1", "a is named twice"),
        ("-H hosts --exclude b:0", "uneven: a has 4 and b has 3"),
        ("-H hosts --exclude a@b@c.example", "leaves no device"),
        ("-H hosts --include a --exclude b", "--include and --exclude exclude each other"),
        ("-H hosts --exclude a --num_gpus 1", "--exclude and --num_gpus exclude each other"),
        ("-H hosts --num_nodes 4", "--num_nodes 4 is more than the 3"),
        ("-H hosts --num_gpus 5", "--num_gpus 5 is out of range: a has 4 slots"),
        ("-H hosts --num_gpus 0", "'0' is not a whole number of 1 or more"),
        ("-H hosts --master_port 70000", "from 1 to 65535"),
        ("-H hosts --master_addr a:1234", "a port goes in --master_port"),
        ("-H hosts --no_ssh", "go together"),
        ("-H hosts --node_rank 0", "go together"),
        ("-H hosts --no_ssh --node_rank 3", "the last rank is 2"),
        ("-H hosts --simulate 2x4", "drop --hostfile"),
        ("-H hosts --ssh_args=-oNonsense=1", "ssh refuses its options.*nonsense"),
        ("--no_ssh --node_rank 0", "needs a --hostfile, or else"),
        ("--num_nodes 2", "needs a --hostfile"),
        ("--simulate 2x0", "as in 2x4"),
        ("--env_file nowhere", "cannot read the env file nowhere"),
        ("--env_file hosts", "hosts, line 1: it is not of the form NAME=value"),
        ("--launcher OpenMPI", "'OpenMPI' is not supported: .* with mpirun"),
        ("--launcher=slurm", "srun --ntasks-per-node=1"),
        ("--launcher_args=-x", "with --ssh_args"),
        ("--autotuning tune", "zeropp estimate"),
        ("--elastic_training", "use --max_restarts"),
        ("--min_elastic_nodes 1", "use --max_restarts"),
        ("--venv_script env.sh", "--env_file"),
        ("--save_pid", "signal the launcher"),
        ("--nproc_per_node 8", "use --num_gpus"),
        ("--bind_core_list 3-1", "not a list of cores"),
        ("--module --no_python", "exclude each other"),
        ("--max_restarts -1", "'-1' is not a whole number"),
        ("-H hosts --no_ssh --node_rank 0 --max_restarts 1", "drop --no_ssh"),
        ("--hostfiles=hosts", "unrecognized arguments: --hostfiles"),
    ],
)
def test_bad_options_get_one_line(capfd, options, message):
    assert re.search(message, refusal(capfd, "launch", "--dry-run", *options.split(), "train.py"))


@pytest.mark.parametrize(
    "options",
    [
        "--num_gpus=-1 --num_nodes -1 --exclude= --master_addr= --enable_each_rank_log None",
        "--force_multi --no_local_rank --no_ssh_check --bind_cores_to_rank -q --log_level info",
        "--launcher PDSH --launcher_args= --autotuning= --max_elastic_nodes -1",
        "--num_gpu 4 --num_node=3 --bind_core_list 0",
    ],
)
def test_deepspeeds_options_that_do_not_matter_here(capfd, options):
    got, want = (dry_run(capfd, "-H", "hosts", *x.split()) for x in (options, ""))
    for _, variables in (*got.values(), *want.values()):
        del variables["ZEROPP_JOB"]
    assert got == want


@pytest.mark.parametrize("name", ["", os.devnull])
def test_an_empty_hostfile_name_is_this_node(tmp_path, capfd, name):
    (tmp_path / "default").write_text(HOSTFILE)
    assert slots(capfd, f"--hostfile={name}") == {"localhost": ""}


def test_there_must_be_something_to_run(capfd):
    assert "no script" in refusal(capfd, "launch")
    assert "no command" in refusal(capfd, "ssh", "-H", "hosts")
    assert "name a --hostfile" in refusal(capfd, "ssh", "true")


def test_a_lone_remote_host_is_remote_and_localhost_is_not(tmp_path, capfd):
    (tmp_path / "default").write_text("me@far slots=2\n")
    shell, _ = dry_run(capfd, "--ssh-port", "2222")["far"]
    assert shell[:3] == ["ssh", "-p", "2222"]
    assert shell[-4:] == ["--", "me@far", "exec", "sh"]
    (tmp_path / "default").write_text("localhost slots=2\n")
    assert dry_run(capfd)["localhost"][0] == ["sh"]


def test_without_a_hostfile_filters_choose_among_the_local_gpus(tmp_path, capfd, monkeypatch):
    assert slots(capfd) == {"localhost": ""}
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no GPU here" in refusal(capfd, "launch", "--num_gpus", "1", "train.py")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '580.65.0%s\\n' 6 6 6\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert slots(capfd, "--exclude", "localhost:1") == {"localhost": "0,2"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    assert "has 2 slots" in refusal(capfd, "launch", "--num_gpus", "3", "train.py")
    monkeypatch.setenv("PATH", os.defpath)
    (tmp_path / ".deepspeed_env").write_text("CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES,1,2")
    assert "has 4 slots" in refusal(capfd, "launch", "--num_gpus", "5", "train.py")


def test_the_coordinator_is_what_the_first_alias_stands_for(tmp_path, capfd):
    (tmp_path / "config").write_text("Host a\nHostName first.example\n")

    def masters(*options):
        plan = dry_run(capfd, "-H", "hosts", "--ssh_args=-F config", *options)
        return {(x["MASTER_ADDR"], x["MASTER_PORT"], x["WORLD_SIZE"]) for _, x in plan.values()}

    assert masters() == {("first.example", "29500", "3")}
    assert masters("--exclude", "a") == {("b", "29500", "2")}
    assert masters("--master-addr", "m", "--master-port", "7") == {("m", "7", "3")}


def test_no_ssh_starts_one_rank_here(capfd):
    for options, label, size in [
        ("-H hosts", "b", "3"),
        ("--num_nodes 5 --master_addr a", "node1", "5"),
    ]:
        plan = dry_run(capfd, "--no-ssh", "--node-rank", "1", *options.split())
        ((name, (shell, variables)),) = plan.items()
        assert (name, shell) == (label, ["sh"])
        assert [variables[x] for x in ("RANK", "WORLD_SIZE", "MASTER_ADDR")] == ["1", size, "a"]


@pytest.mark.parametrize("command", ["launch", "ssh"])
def test_a_dry_run_connects_to_nobody_and_imports_no_jax(tmp_path, command):
    (tmp_path / "config").write_text("ProxyCommand touch contacted\n")
    words = [command, "--dry-run", "-H", "hosts", "--ssh_args=-F config", "train.py"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "zeropp_jax", *words],
        env=environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.count("train.py")) == (0, 3)
    assert not os.path.exists("contacted")
    assert "argparse" in done.stderr
    assert not re.search(r"\| +(jax|numpy)$", done.stderr, re.M)
