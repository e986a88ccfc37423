"""Joins a job of several processes."""

import atexit
import faulthandler
import functools
import importlib.util
import inspect
import os
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from zeropp_jax import _checks
from zeropp_jax._distributed import env
from zeropp_jax._distributed.detect import Settings, detect, number

# What a process must know to join, and the variable that a launcher would set for it.
_NEEDED = dict(coordinator_address="MASTER_ADDR", num_processes="WORLD_SIZE", process_id="RANK")
_METHOD = "cluster_detection_method"
_ARGUMENTS = inspect.signature(jax.distributed.initialize).parameters
_CACHE_LOOKUP = "/jax/compilation_cache/compile_requests_use_cache"
# What `initialize` has passed to JAX.
joined: Settings = {}


def initialize(**overrides: Any) -> None:
    """Joins a multi-host job. Call it before anything else uses JAX's devices.

    The job may have been started by `zeropp launch`, by a launcher that sets `MASTER_ADDR`, `RANK`
    and `WORLD_SIZE` (Azure ML, torchrun), by Open MPI or Slurm, or on Cloud TPU. A process that is
    alone, or has joined already, returns at once and opens no socket.

    Args:
      **overrides: Arguments for `jax.distributed.initialize`, which win over what was detected.

    Example:
      >>> import zeropp_jax as zpp
      >>> zpp.initialize()
    """
    given = {name: _checked_argument(name, value) for name, value in overrides.items()}
    overrides = {name: value for name, value in given.items() if value is not None}
    if jax.distributed.is_initialized():
        return avoid_the_cache_on_cpu()
    settings: Settings = {_METHOD: "deactivate"} | (detect() or {}) | overrides
    if settings.keys() >= _NEEDED.keys() and _METHOD not in overrides:
        settings[_METHOD] = "deactivate"
    if settings[_METHOD] == "deactivate":
        if not settings.keys() & _NEEDED.keys():
            return
        settings = _checked(settings)
    elif settings[_METHOD] == "mpi4py" and not importlib.util.find_spec("mpi4py"):
        raise ValueError(
            "This MPI does not say where process 0 runs: set MASTER_ADDR to its address, or "
            "install mpi4py."
        )
    jax.distributed.initialize(**settings)
    if jax.distributed.is_initialized():
        atexit.register(_hurry_after_a_crash)  # It runs before JAX's own handler.
        avoid_the_cache_on_cpu()
        joined.update(settings)


@functools.cache
def avoid_the_cache_on_cpu() -> None:
    """Turns the persistent compilation cache off, if the job turns out to run on CPUs.

    There each process has its own key, and only process 0 writes. So it alone would load a program,
    which saves the job no time, and can deadlock with the programs that the others have compiled.
    Asking for the platform now would start the back end, so that is left to the first lookup.
    """

    def listen(event: str, **_: Any) -> None:
        if event == _CACHE_LOOKUP and jax.default_backend() == "cpu" and jax.process_count() > 1:
            jax.config.update("jax_enable_compilation_cache", False)
            compilation_cache.reset_cache()

    jax.monitoring.register_event_listener(listen)


def check_launch() -> None:
    """Raises if this process has other devices than `zeropp launch` meant it to have."""
    slots = os.environ.get(env.SLOTS)
    if slots is None:
        return
    if number("WORLD_SIZE", 1) > 1 and not jax.distributed.is_initialized():
        raise ValueError(
            f"zeropp launch started {number('WORLD_SIZE')} processes, but this one has not joined "
            "them and would train alone: call zeropp_jax.initialize() at the start of the script."
        )
    wanted, found = len(slots.split(",")), jax.local_device_count()
    if slots and jax.default_backend() == "gpu" and found != wanted:
        raise ValueError(
            f"zeropp launch gave this host {wanted} slots, but JAX finds {found} of those GPUs: "
            "correct the hostfile's slots=."
        )


def _hurry_after_a_crash() -> None:
    """Limits the shutdown after an uncaught exception to five seconds.

    JAX would wait five minutes for its peers to exit too, while they wait in a collective.
    """
    if hasattr(sys, "last_value"):  # An exception was not caught.
        sys.stdout.flush()
        # Unlike a Python thread, this timer can start during shutdown. It exits with status 1.
        faulthandler.dump_traceback_later(5, file=os.open(os.devnull, os.O_WRONLY), exit=True)


def _checked_argument(name: str, value: Any) -> Any:
    """Returns an argument of `initialize` with Python's integers, the only ones that JAX takes."""
    if name not in _ARGUMENTS:
        raise ValueError(
            f"{name}={value!r} is no argument of jax.distributed.initialize: use one of "
            f"{', '.join(_ARGUMENTS)}."
        )
    if value is not None and name == "local_device_ids":
        return [_checks.integer(name, x) for x in np.ravel(value).tolist()]
    if value is not None and (name in ("num_processes", "process_id") or _checks.is_integer(value)):
        return _checks.integer(name, value)
    return value


def _checked(settings: Settings) -> Settings:
    """Checks and completes the settings of a job for which JAX detects nothing itself.

    A coordinator on loopback is kept off the other interfaces.
    """
    for name in ("coordinator_address", "coordinator_bind_address"):
        if value := os.environ.get(f"JAX_{name.upper()}"):
            settings = {name: value} | settings
    for name, variable in _NEEDED.items():
        if name not in settings:
            raise ValueError(f"This job's {name} is unknown: set {variable}, or pass {name}=.")
    rank, size = settings["process_id"], settings["num_processes"]
    if not 0 <= rank < size:
        raise ValueError(f"process_id={rank} is not in a job of {size} processes: count from 0.")
    address = settings["coordinator_address"]
    host, _, port = str(address).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise _checks.invalid("coordinator_address", address, "'HOST:PORT'")
    if env.is_loopback(host):
        settings = {"coordinator_bind_address": address} | settings
    if rank == 0:
        own, _, port = settings.get("coordinator_bind_address", f":{port}").rpartition(":")
        env.check_free(own, int(port))
    return settings
