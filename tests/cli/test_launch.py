"""`launch` and `ssh` with real processes, through a real sshd. These scripts import no JAX."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest

import sshd
from commands import ZEROPP, alive, environment, free_port, started, stat, wait_for, zeropp
from lib import namespaces

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "; touch x",
    "$HOME",
    "`id`",
    "*",
    "",
    "\\",
    "a\nb",
    "--",
    "-H",
    "--help",
    "é!",
]
ECHO = """
import json, os, sys
names = "RANK", "JAX_ODD", "TOKEN", "CUDA_VISIBLE_DEVICES", "JAX_NUM_CPU_DEVICES", "SSH_CLIENT"
variables = {name: os.environ.get(name) for name in names}
print(json.dumps([sys.argv[1:], variables, os.getcwd(), sys.executable, sys.path[0], __name__]))
print("a warning", end="", file=sys.stderr)
"""
# It starts a child, and a grandchild that leaves both its session and its parent.
SLEEPER = """
import os, pathlib, signal, subprocess, sys, time
rank = os.environ["RANK"]
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
if "polite" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
pids = [os.getpid(), os.getppid(), subprocess.Popen(["sleep", "100"]).pid]
if "tame" not in sys.argv:
    daemon = "sleep 100 >/dev/null 2>&1 & echo $!"
    pids.append(int(subprocess.check_output(["sh", "-c", daemon], start_new_session=True)))
pathlib.Path(f"new{rank}").write_text(" ".join(map(str, pids)))
os.rename(f"new{rank}", f"pids{rank}")
for _ in range(2000):
    if rank == "1" and os.path.exists("do"):
        exec(open("do").read())
    time.sleep(0.05)
"""


def printed(done):
    lines = (re.fullmatch(r"\[(.*?)\] (.*)", line) for line in done.stdout.splitlines())
    return {line[1]: json.loads(line[2]) for line in lines}


@contextlib.contextmanager
def sleepers(folder, options, *args, **more):
    """Yields the launcher and each rank's process ids. Afterwards all of those must be gone."""
    (folder / "sleeper.py").write_text(SLEEPER)
    options = ["--master_port", free_port(), *options]
    with started(folder, "launch", *options, "sleeper.py", *args, **more) as launcher:
        files = [folder / f"pids{rank}" for rank in (0, 1)]
        wait_for(lambda: all(file.exists() for file in files))
        pids = [list(map(int, file.read_text().split())) for file in files]
        try:
            yield launcher, pids
            wait_for(lambda: not any(alive(pid) for rank in pids for pid in rank), seconds=30)
        except BaseException:
            for pid in (pid for rank in pids for pid in rank if alive(pid)):
                os.kill(pid, signal.SIGKILL)
            raise


def do(folder, code):
    (folder / "doing").write_text(code)
    (folder / "doing").rename(folder / "do")


def ending(launcher):
    stderr = launcher.communicate(timeout=30)[1]
    return launcher.returncode, stderr.splitlines()[-1].removeprefix("zeropp launch: ")


def test_arguments_and_variables_reach_every_host_unchanged(tmp_path, cluster):
    folder = tmp_path / "it's a $folder; really"
    (folder / "my code").mkdir(parents=True)
    (folder / "my code/echo.py").write_text(ECHO)
    (tmp_path / "hosts").rename(folder / "hosts")
    (folder / ".deepspeed_env").write_text("TOKEN='$a;b'\n")
    odd = " ".join(AWKWARD)
    options = [*cluster, "--include", "alpha:0,1@beta:1,3", "--master_port", free_port()]
    done = zeropp(folder, "launch", *options, "my code/echo.py", *AWKWARD, JAX_ODD=odd)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stderr.splitlines()) == ["[alpha] a warning", "[beta] a warning"]
    for host, rank, gpus in [("alpha", "0", "0,1"), ("beta", "1", "1,3")]:
        args, variables, *rest = printed(done)[host]
        assert args == AWKWARD
        assert variables.pop("SSH_CLIENT").startswith("127.0.0.1 ")
        assert list(variables.values()) == [rank, odd, "$a;b", gpus, "2"]
        assert rest == [str(folder), sys.executable, str(folder / "my code"), "__main__"]


def test_a_module_on_this_node_takes_its_slots_from_the_visible_gpus(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    for options, gpus in [([], "4,5,6"), (["--include", "localhost:0,2"], "4,6")]:
        words = ["launch", *options, "--module", "echo", *AWKWARD]
        args, variables, *_ = printed(zeropp(tmp_path, *words, CUDA_VISIBLE_DEVICES="4,5,6"))[
            "localhost"
        ]
        assert args == AWKWARD
        assert (variables["CUDA_VISIBLE_DEVICES"], variables["SSH_CLIENT"]) == (gpus, None)


def test_an_env_files_text_arrives_as_utf_8_in_any_locale(tmp_path):
    (tmp_path / ".deepspeed_env").write_text("NAME=Jürgen\n", "utf-16")
    (tmp_path / "show.py").write_text("import os; print(os.environb[b'NAME'])")
    ascii_only = dict(LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    done = zeropp(tmp_path, "launch", "show.py", **ascii_only)
    assert done.stdout == f"[localhost] {'Jürgen'.encode()}\n"


def test_a_program_gets_its_cores_its_log_and_the_launchers_signal(tmp_path):
    core = max(os.sched_getaffinity(0))
    (tmp_path / "run.sh").write_text(
        "#!/bin/sh\ntrap 'echo bye >&2; exit 0' TERM\n"
        'echo "$1" $(grep Cpus_allowed_list /proc/self/status)\nsleep 100 & wait'
    )
    (tmp_path / "run.sh").chmod(0o755)
    options = "--bind_cores_to_rank", "--bind_core_list", core, "--enable_each_rank_log", "logs"
    words = "launch", "--simulate", "2x1", "--no_python", *options, "./run.sh", "a b"
    with started(tmp_path, *words) as launcher:
        wait_for(lambda: (tmp_path / "out").read_text().count("\n") == 2)
        launcher.terminate()
        assert ending(launcher) == (143, "stopped by SIGTERM")
    logs = {x.name: x.read_text() for x in (tmp_path / "logs").iterdir()}
    assert logs == {f"rank{i}.log": f"a b Cpus_allowed_list: {core}\nbye\n" for i in (0, 1)}
    assert "cannot run ./none in" in zeropp(tmp_path, "launch", "--no_python", "./none").stderr


@pytest.mark.parametrize(
    ("code", "once"),
    [
        ("raise KeyError('k')", ["Traceback"]),
        ("sys.exit('no data')", ["no data"]),
        ("sys.exit('no data:\\nnone at all')", ["] none at all"]),
        (
            "raise (KeyError, OSError, OSError)[int(os.environ['RANK'])]",
            ["Traceback", "also failed"],
        ),
    ],
)
def test_a_cause_is_printed_once(tmp_path, code, once):
    (tmp_path / "bad.py").write_text(f"import os, sys\n{code}")
    stderr = zeropp(tmp_path, "launch", "--simulate", "3x1", "bad.py").stderr
    assert [stderr.count(text) for text in once] == [1] * len(once), stderr


def test_no_output_is_lost_or_mixed(tmp_path):
    (tmp_path / "talk.py").write_text(
        "import os\nfor i in range(2000): print(os.environ['RANK'] * i)\nprint('1%\\r2%', end='')"
    )
    lines = zeropp(tmp_path, "launch", "--simulate", "3x1", "talk.py").stdout.splitlines()
    for rank in "012":
        own = [x.partition(" ")[2] for x in lines if x.startswith(f"[node{rank}] ")]
        assert own == [*(rank * i for i in range(2000)), "1%", "2%"]
    assert len(lines) == 3 * 2002


@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        ("sys.exit(7)", 7, ""),
        ("os._exit(9)", 9, ""),
        ("sys.exit('no data')", 1, " (no data)"),
        ("1 / 0", 1, " (ZeroDivisionError: division by zero)"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, " (killed by SIGKILL)"),
    ],
)
def test_a_failure_ends_the_job_with_its_status(tmp_path, cluster, code, status, cause):
    with sleepers(tmp_path, cluster) as (launcher, _):
        do(tmp_path, code)
        assert ending(launcher) == (status, f"beta failed first: exit status {status}{cause}")


@pytest.mark.slow
def test_processes_that_will_not_end_are_killed(tmp_path, cluster):
    with sleepers(tmp_path, cluster, "stubborn") as (launcher, _):
        do(tmp_path, "import atexit; atexit.register(time.sleep, 100); sys.exit(3)")
        *_, killed, last = launcher.communicate(timeout=30)[1].splitlines()
    assert killed.endswith("] zeropp: the script did not end in time, and is killed")
    assert (launcher.returncode, last) == (3, "zeropp launch: beta failed first: exit status 3")


def test_a_death_is_blamed_before_an_exception_that_is_heard_of_first(tmp_path):
    with sleepers(tmp_path, ["--simulate", "2x1"]) as (launcher, pids):
        later = f"atexit.register(os.kill, {pids[0][0]}, 9); atexit.register(time.sleep, 0.1)"
        do(tmp_path, f"import atexit; {later}; 1 / 0")
        assert ending(launcher) == (137, "node0 failed first: exit status 137 (killed by SIGKILL)")


def test_a_killed_supervisor_takes_its_script_along(tmp_path, cluster):
    with sleepers(tmp_path, cluster, "tame") as (launcher, pids):
        os.kill(pids[1][1], signal.SIGKILL)
        status, message = ending(launcher)
        assert status != 0
        assert message.startswith("beta failed first")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP])
@pytest.mark.parametrize("remote", [True, False])
def test_the_job_ends_with_the_launcher(tmp_path, request, remote, number):
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("under nohup a job outlives its terminal")
    options = request.getfixturevalue("cluster") if remote else ["--simulate", "2x1"]
    with sleepers(tmp_path, options) as (launcher, _):
        launcher.send_signal(number)
        if number in (signal.SIGINT, signal.SIGTERM):
            assert ending(launcher) == (128 + number, f"stopped by {number.name}")


@pytest.mark.slow
def test_sigterm_leaves_time_to_save_and_ctrl_c_cuts_it_short(tmp_path, cluster):
    with sleepers(tmp_path, [*cluster, "--grace", "100"], "stubborn") as (launcher, pids):
        # It exits at once, and goes on saving for longer than a failed script would get.
        saving = "threading.Timer(6, open, ('saved', 'w')).start()"
        handler = f"lambda *_: ({saving}, sys.exit(143))"
        do(tmp_path, f"import threading; signal.signal(signal.SIGTERM, {handler}); os.remove('do')")
        wait_for(lambda: not (tmp_path / "do").exists())
        launcher.terminate()
        wait_for((tmp_path / "saved").exists)
        assert all(map(alive, pids[0]))
        launcher.send_signal(signal.SIGINT)
        assert ending(launcher) == (143, "stopped by SIGTERM")


def test_a_finished_job_leaves_nothing_and_waits_for_all(tmp_path):
    with sleepers(tmp_path, ["--simulate", "2x1"]) as (launcher, pids):
        do(tmp_path, "sys.exit(0)")
        wait_for(lambda: not any(map(alive, pids[1])))
        assert all(map(alive, pids[0]))
        os.kill(pids[0][0], signal.SIGTERM)
        assert ending(launcher) == (143, "node0 failed first: exit status 143 (killed by SIGTERM)")


def test_a_closed_pipe_ends_the_job(tmp_path):
    (tmp_path / "talk.py").write_text("for _ in range(10**8): print('y')")
    pipe = subprocess.PIPE
    command = [*ZEROPP, "launch", "talk.py"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(tmp_path), stdout=pipe
    ) as launcher:
        assert launcher.stdout.readline() == b"[localhost] y\n"
        launcher.stdout.close()
        assert launcher.wait(30) == 141


@pytest.mark.parametrize("code", ["print('y', end='')", "import time; print('y'); time.sleep(100)"])
def test_a_full_disk_is_named(tmp_path, code):
    (tmp_path / "talk.py").write_text(code)
    (tmp_path / "out").symlink_to("/dev/full")
    with started(tmp_path, "launch", "talk.py") as launcher:
        status, message = ending(launcher)
    assert (status, message.endswith("No space left on device")) == (1, True)


@pytest.mark.parametrize("target", ["pack/__main__.py", "--module pack"])
def test_the_script_is_main_to_the_end(tmp_path, target):
    """The same as under `python`, even beside a file that shadows a module of the launcher's."""
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack/__init__.py").touch()
    (tmp_path / "ctypes.py").write_text("raise SystemExit(5)")
    (tmp_path / "pack/__main__.py").write_text(
        "import atexit, pickle, sys\nclass A: pass\n"
        "atexit.register(lambda *a: print(pickle.dumps(A()), *a), sys.argv, __file__, __package__)"
    )
    command = [sys.executable, *target.replace("--module", "-m").split()]
    want = subprocess.check_output(command, cwd=tmp_path, env=environment(tmp_path), text=True)
    assert zeropp(tmp_path, "launch", *target.split()).stdout == f"[localhost] {want}"


def test_a_traceback_starts_in_the_script(tmp_path):
    (tmp_path / "bad.py").write_text("def f():\n    raise KeyError('k')\nf()\n")
    done = zeropp(tmp_path, "launch", "bad.py")
    assert re.findall(r'File "(.*)", line (\d)', done.stderr) == [
        (str(tmp_path / "bad.py"), line) for line in "32"
    ]
    done = zeropp(tmp_path, "launch", "missing.py")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"there is no script missing.py in {tmp_path}" in done.stderr


@pytest.mark.slow
def test_a_host_that_never_answers(tmp_path, cluster, ssh_folder, ssh_port):
    with sshd.silent_port() as port:
        aliases = {"alpha": ("127.0.0.1", ssh_port), "beta": ("127.0.0.1", port)}
        options = [*cluster, *sshd.client_options(ssh_folder, aliases), "--timeout", "5"]
        (tmp_path / "touch.py").write_text("open('started', 'w')")
        done = zeropp(tmp_path, "launch", *options, "--master_port", free_port(), "touch.py")
    assert done.returncode == 255
    assert re.search(r"beta failed first: exit status 255 \(.*timed out.*\)\n$", done.stderr)
    assert not (tmp_path / "started").exists()


def test_a_second_job_on_the_same_port_starts_nowhere(tmp_path, cluster):
    options = [*cluster, "--master_port", free_port()]
    (tmp_path / "touch.py").write_text("open('started', 'w')")
    with sleepers(tmp_path, options) as (launcher, _):
        done = zeropp(tmp_path, "launch", *options, "touch.py")
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert re.search("alpha failed first: .* is in use", done.stderr)
        assert not (tmp_path / "started").exists()
        assert launcher.poll() is None
        launcher.kill()


@pytest.mark.slow
def test_a_job_that_ended_while_the_launcher_was_suspended_is_no_success(tmp_path, cluster):
    with sleepers(tmp_path, [*cluster, "--timeout", "3"], "polite") as (launcher, pids):
        launcher.send_signal(signal.SIGSTOP)
        wait_for(lambda: not any(alive(pid) for rank in pids for pid in rank))
        launcher.send_signal(signal.SIGCONT)
        status, message = ending(launcher)
    assert (status, "heard nothing from the launcher" in message) == (255, True)


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces_work")
def test_a_host_that_is_cut_off_ends_its_own_processes(tmp_path, ssh_folder):
    if os.geteuid() != 0 or "4294967295" not in open("/proc/self/uid_map").read():  # noqa: SIM115
        pytest.skip("sshd cannot change its groups in a user namespace")
    (tmp_path / "hosts").write_text("alpha slots=1\nbeta slots=1\n")
    with namespaces.Network(2) as network, contextlib.ExitStack() as servers:
        aliases = {
            name: (address, servers.enter_context(sshd.serve(ssh_folder, network.on(i), address)))
            for i, (name, address) in enumerate(
                zip(["alpha", "beta"], network.addresses, strict=True)
            )
        }
        options = ["-H", "hosts", *sshd.client_options(ssh_folder, aliases), "--timeout", "3"]
        with sleepers(tmp_path, options, prefix=network.on(0)) as (launcher, pids):
            # Beta's sshd will never hear that this connection is over.
            servers.callback(os.kill, int(stat(pids[1][1])[1]), signal.SIGKILL)
            network.unplug(1)
            status, message = ending(launcher)
    assert status == 255
    assert re.match(r"beta failed first: .*not responding", message)


def test_ssh_shows_each_hosts_output_and_status(tmp_path, cluster):
    # The first to arrive waits for the second, so they must run at once.
    line = "if mkdir lock 2>&-; then sh -c 'until [ -e met ]; do sleep 0.1; done'; echo first; "
    line += "else touch met; echo second >&2; exit 5; fi"
    done = zeropp(tmp_path, "ssh", *cluster, f"cd '{tmp_path}'; {line}")
    first = re.fullmatch(r"\[(alpha|beta)\] first\n", done.stdout)[1]
    statuses = [f"zeropp ssh: {x}: exit status {0 if x == first else 5}" for x in ("alpha", "beta")]
    assert done.stderr.splitlines() == [
        f"[{'beta' if first == 'alpha' else 'alpha'}] second",
        *statuses,
    ]
    assert done.returncode == 5


def test_ssh_keeps_several_words_as_they_are(tmp_path, cluster):
    show = "import json, sys; print(json.dumps([sys.argv[1:], sys.stdin.read()]))"
    done = zeropp(tmp_path, "ssh", *cluster, "-e", "alpha", sys.executable, "-c", show, *AWKWARD)
    assert (done.returncode, printed(done)) == (0, {"beta": [AWKWARD, ""]})


def test_ssh_port_and_a_host_that_refuses(tmp_path, cluster, ssh_folder, ssh_port):
    with sshd.silent_port() as closed:
        aliases = {"alpha": ("127.0.0.1", ssh_port), "beta": ("127.0.0.1", closed)}
    options = [*cluster, *sshd.client_options(ssh_folder, aliases)]
    done = zeropp(tmp_path, "ssh", *options, "echo", "1")
    assert (done.returncode, printed(done)) == (255, {"alpha": 1})
    assert re.search(r"zeropp ssh: beta: exit status 255 \(.*refused\)", done.stderr)
    done = zeropp(tmp_path, "ssh", *options, "--ssh_port", ssh_port, "echo", "1")
    assert (done.returncode, printed(done)) == (0, {"alpha": 1, "beta": 1})


@pytest.mark.slow
def test_ctrl_c_ends_sshs_commands(tmp_path, cluster):
    with started(tmp_path, "ssh", *cluster, "trap '' TERM; sleep 100 & echo $!; wait") as process:
        wait_for(lambda: (tmp_path / "out").read_text().count("\n") == 2)
        pids = re.findall(r"\d+", (tmp_path / "out").read_text())
        assert all(map(alive, pids))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    wait_for(lambda: not any(map(alive, pids)))
