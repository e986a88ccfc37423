"""`launch --max_restarts`, with real processes that import no JAX."""

import os
import re
import signal
import sys

import pytest

from commands import alive, free_port, started, wait_for, zeropp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# Each attempt notes which processes of the earlier ones still exist. Then rank 1 runs `argv[1]`.
SCRIPT = """
import glob, os, pathlib, signal, subprocess, sys, time
attempt, rank = int(os.environ["ZEROPP_RESTART_COUNT"]), int(os.environ["RANK"])
earlier = [pid for x in glob.glob(f"pids{attempt - 1}-*") for pid in open(x).read().split()]
left = [pid for pid in earlier if os.path.exists(f"/proc/{pid}/exe")]
print("attempt", attempt, "found", left)
daemon = subprocess.Popen(["sleep", "100"], start_new_session=True)
pathlib.Path(f"new{rank}").write_text(f"{os.getpid()} {daemon.pid}")
os.rename(f"new{rank}", f"pids{attempt}-{rank}")
while len(glob.glob(f"pids{attempt}-*")) < 2:
    time.sleep(0.02)
exec(sys.argv[1])
"""


def words(folder, code, *options):
    (folder / "job.py").write_text(SCRIPT)
    return "launch", *(options or ["--simulate", "2x1"]), "--max_restarts", 2, "job.py", code


def attempts(folder):
    return len(list(folder.glob("pids*-1")))


@pytest.mark.parametrize(
    ("failures", "status"), [(2, 0), pytest.param(3, 7, marks=pytest.mark.slow)]
)
def test_a_failed_job_starts_again_once_all_of_it_is_gone(tmp_path, failures, status):
    code = f"if attempt < {failures}: sys.exit(7) if rank else time.sleep(100)"
    done = zeropp(tmp_path, *words(tmp_path, code))
    assert done.returncode == status, done.stderr
    want = [f"[node{rank}] attempt {i} found []" for rank in (0, 1) for i in range(3)]
    assert sorted(done.stdout.splitlines()) == want
    assert re.findall(r"restart (\d) of 2 in (\d) s", done.stderr) == [("1", "1"), ("2", "2")]
    assert done.stderr.count("node1 failed first: exit status 7") == failures


@pytest.mark.slow
def test_a_host_that_was_lost_starts_only_once_its_processes_are_gone(tmp_path, cluster):
    """Its connection ends, and its script then takes longer to go than the launcher pauses."""
    ignore = "signal.signal(signal.SIGTERM, signal.SIG_IGN) if rank else 0"
    parent = "int(open(f'/proc/{os.getppid()}/stat').read().rpartition(')')[2].split()[1])"
    code = f"if not attempt: {ignore}; rank and os.kill({parent}, 9); time.sleep(100)"
    done = zeropp(tmp_path, *words(tmp_path, code, *cluster, "--master_port", free_port()))
    assert done.returncode == 0, done.stderr
    assert "beta failed first: exit status 255" in done.stderr
    assert done.stdout.count("attempt 1 found []") == 2


@pytest.mark.parametrize(
    ("number", "when"),
    [
        (signal.SIGTERM, "running"),
        (signal.SIGTERM, "stopping"),
        (signal.SIGINT, "pausing"),
        pytest.param(signal.SIGINT, "running", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "stopping", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, "pausing", marks=pytest.mark.slow),
    ],
)
def test_a_signal_never_restarts(tmp_path, number, when):
    slowly = (
        "signal.signal(signal.SIGTERM, lambda *_: (open('told', 'w'), time.sleep(2), sys.exit()))"
    )
    code = {
        "running": "time.sleep(100)",
        "stopping": f"sys.exit(7) if rank else ({slowly}, time.sleep(100))",
        "pausing": "sys.exit(7)",
    }[when]
    with started(tmp_path, *words(tmp_path, code)) as launcher:
        if when == "pausing":
            next(line for line in launcher.stderr if "restart 2 of 2" in line)
        else:
            wait_for((tmp_path / ("told" if when == "stopping" else "pids0-1")).exists)
        launcher.send_signal(number)
        assert launcher.wait(30) == (7 if when == "stopping" else 128 + number)
    assert attempts(tmp_path) == (2 if when == "pausing" else 1)
    assert not any(alive(pid) for x in tmp_path.glob("pids*") for pid in x.read_text().split())


def test_nor_does_sigterm_to_one_script(tmp_path):
    with started(tmp_path, *words(tmp_path, "time.sleep(100)")) as launcher:
        wait_for((tmp_path / "pids0-1").exists)
        os.kill(int((tmp_path / "pids0-1").read_text().split()[0]), signal.SIGTERM)
        assert (launcher.wait(30), attempts(tmp_path)) == (143, 1)
