"""What a script finds in its environment, after a real shell has set it."""

import json
import shutil
import subprocess
import sys

import pytest

from commands import free_port, refusal, zeropp
from zeropp_jax._cli.remote import environment

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"
HOST = {"HOME": "/home/a b", "OWN": "x 'y' * $(touch ran)", "EMPTY": ""}
VALUES = {
    "/lib:$OWN:${OWN}z": f"/lib:{HOST['OWN']}:{HOST['OWN']}z",
    "~/a:~/b:c~:~": "/home/a b/a:/home/a b/b:c~:/home/a b",
    '"~ $EMPTY$HOME # b" # c': "~ /home/a b # b",
    "'$OWN ~ ${ \\'": "$OWN ~ ${ \\",
    "<$UNSET>": "<>",
    "a${EMPTY:+:$EMPTY}${HOME:+:${HOME}}${UNSET:-b c}${EMPTY-d}": "a:/home/a bb c",
    "\\$OWN $ $$ $1 } a\\b": "$OWN $ $$ $1 } a\\b",
    "$(touch ran) `touch ran`; touch ran & $((1+1)) *": None,
    "${UNSET:-$(touch ran)`touch ran`'\"}": "$(touch ran)`touch ran`'\"",
    '"x" "y" it\'s Grüße\u2028 --a=1#z': None,
    " # Nothing.": "",
    "  spaced  ": "spaced",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("DS_ENV_FILE", raising=False)


def on_host(env_file=None, shell="sh"):
    commands = environment.collect(env_file).commands({"RANK": "3"})
    script = " && ".join([*commands, f'exec "$0" -I -X utf8 -c "{SHOW}"'])
    done = subprocess.check_output([shutil.which(shell), "-c", script, sys.executable], env=HOST)
    return json.loads(done)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shell", "encoding", "form"),
    [
        ("sh", "utf-8", "V{}={}\n"),
        ("bash", "utf-8-sig", "export V{}={}\r\n\r\n# A comment.\r\n"),
        ("sh", "utf-16", "\t V{} = {}\r"),
    ],
)
def test_variables_are_expanded_and_all_else_is_text(tmp_path, shell, encoding, form):
    if not shutil.which(shell):
        pytest.skip(f"there is no {shell}")
    text = "".join(form.format(*x) for x in enumerate(VALUES))
    (tmp_path / ".deepspeed_env").write_bytes(text.encode(encoding))
    found = on_host(shell=shell)
    want = [written if value is None else value for written, value in VALUES.items()]
    assert [found[f"V{i}"] for i in range(len(VALUES))] == want
    assert not (tmp_path / "ran").exists()


@pytest.mark.quick
def test_each_source_sees_those_before_it(tmp_path, monkeypatch):
    forwarded = "JAX_A XLA_A NCCL_A PYTHONA UCX_A MV2_A MLFLOW_A LIBTPU_INIT_ARGS".split()
    for name in (*forwarded, "SECRET", "MY_JAX_A"):
        monkeypatch.setenv(name, "$shell")
    (tmp_path / "home/.deepspeed_env").write_text("A=$JAX_A,home\nRANK=7")
    (tmp_path / ".deepspeed_env").write_text("A=$A,here")
    (tmp_path / "more").write_text("A=$A,more\nB=$A,$RANK,$SECRET")
    found = on_host(tmp_path / "more")
    assert (found["B"], found["RANK"]) == ("$shell,home,here,more,3,", "3")
    assert [name for name, value in sorted(found.items()) if value == "$shell"] == sorted(forwarded)

    (tmp_path / "home/more").write_text("A=other")
    monkeypatch.setenv("DS_ENV_FILE", "more")
    assert on_host()["A"] == "other,more"
    monkeypatch.setenv("DS_ENV_FILE", str(tmp_path / "more"))
    assert on_host(tmp_path / "more")["A"] == ",more"


@pytest.mark.quick
@pytest.mark.parametrize("value", ["${SECRET%x}", "${SECRET", "${}", "${A:-${SECRET}"])
def test_other_expansions_are_refused_and_not_shown(tmp_path, capfd, value):
    (tmp_path / ".deepspeed_env").write_text(f"\nA={value}")
    line = refusal(capfd, "launch", "train.py")
    assert "line 2: only $NAME" in line
    assert "SECRET" not in line


@pytest.mark.quick
def test_a_named_file_must_exist(capfd, monkeypatch):
    monkeypatch.setenv("DS_ENV_FILE", "job.env")
    assert "DS_ENV_FILE names job.env, which is not" in refusal(capfd, "launch", "train.py")


def test_each_host_expands_from_its_own_environment(tmp_path, cluster):
    (tmp_path / "job.env").write_text("FROM=$SSH_CLIENT\nTEXT=$(touch ran) `id` 'é\"", "utf-8")
    (tmp_path / "show.py").write_text(SHOW)
    words = "launch", *cluster, "--master_port", free_port(), "show.py"
    done = zeropp(tmp_path, *words, DS_ENV_FILE="job.env", SSH_CLIENT="the launcher's")
    hosts = [json.loads(line.partition(" ")[2]) for line in done.stdout.splitlines()]
    assert len({x["FROM"] for x in hosts}) == 2
    for x in hosts:
        assert (x["FROM"], x["TEXT"]) == (x["SSH_CLIENT"], "$(touch ran) `id` 'é\"")
    assert not (tmp_path / "ran").exists()
