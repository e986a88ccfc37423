"""The further options of DeepSpeed's launcher, so that its command lines work or say what does."""

import argparse
import re
from pathlib import Path
from typing import Any

from zeropp_jax._cli.arguments import Parser, limit

# There is one process on each host, no `--local_rank`, and no check before connecting.
_WITHOUT_EFFECT = "--force_multi", "--no_local_rank", "--no_ssh_check"
_BY_ITSELF = "start one process on each host, which zeropp_jax.initialize() joins, with"
_MPI = f"{_BY_ITSELF} mpirun, or drop the option to use SSH"
_LAUNCHERS = dict.fromkeys(["openmpi", "mpich", "impi", "mvapich"], _MPI) | {
    "slurm": f"{_BY_ITSELF} srun --ntasks-per-node=1 python script.py"
}
_ELASTIC = "use --max_restarts, which reads the hostfile again for each attempt"
# Each with the value that turns it off, and the way to do it here.
_REFUSED = {
    "--launcher_args": ("", "give options for ssh with --ssh_args"),
    "--autotuning": ("", "compare plans with zeropp estimate, and on your links with zeropp check"),
    "--min_elastic_nodes": ("-1", _ELASTIC),
    "--max_elastic_nodes": ("-1", _ELASTIC),
    "--venv_script": ("", "hosts use the launcher's Python, so put any variables in an --env_file"),
    "--nnodes": (None, "use --num_nodes"),
    "--nproc_per_node": (None, "use --num_gpus: one process drives all of a host's devices"),
}
_REFUSED_FLAGS = {
    "--elastic_training": _ELASTIC,
    "--save_pid": "signal the launcher itself, whose id a shell has in $!, to end the whole job",
}


class _Refuse(argparse.Action):
    """Ends with one line, unless the value is `default`. `const` has the remedy."""

    def __call__(self, parser: Any, _: Any, value: Any, option: str | None = None) -> None:
        if value != self.default:
            parser.error(f"{option} is not supported: {self.const}")


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    logs = "also add each host's output to FOLDER/rankN.log"
    add("--enable_each_rank_log", type=_folder, metavar="FOLDER", help=logs)
    add("--bind_cores_to_rank", action="store_true", help="keep each process to --bind_core_list")
    add("--bind_core_list", type=_cores, metavar="CORES", help="such as 0-15,32 (default: all)")

    def hidden(*names: str, **options: Any) -> None:
        add(*names, help=argparse.SUPPRESS, **options)

    hidden("--num_gpu", dest="num_gpus", type=limit)  # DeepSpeed takes abbreviations.
    hidden("--num_node", dest="num_nodes", type=limit)
    hidden("--launcher", type=_launcher)
    hidden("--log_level")
    hidden("-q", "--quiet", *_WITHOUT_EFFECT, action="store_true")
    for name, (off, remedy) in _REFUSED.items():
        hidden(name, action=_Refuse, default=off, const=remedy)
    for name, remedy in _REFUSED_FLAGS.items():
        hidden(name, action=_Refuse, nargs=0, const=remedy)


def _folder(text: str) -> Path | None:
    return None if text in ("", "None") else Path(text).expanduser()


def _cores(text: str) -> str:
    parts = [re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", x.strip()) for x in text.split(",")]
    if not all(x and int(x[1]) <= int(x[2] or x[1]) for x in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of cores such as 0-15,32")
    return text


def _launcher(text: str) -> str:
    if text.lower() not in ("pdsh", "ssh"):
        remedy = _LAUNCHERS.get(text.lower(), "drop the option to use SSH")
        raise argparse.ArgumentTypeError(f"{text!r} is not supported: {remedy}")
    return text
