import gc
import os
from importlib.metadata import version

# The suite spends its time compiling tiny programs. Unoptimized machine code halves that.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")
if version("jaxlib") == "0.10.2":  # Its older emitters save another third. The flag is gone later.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax
import pytest

import sshd
from lib import h100, namespaces

gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep most of them.
h100.compile_only()
jax.config.update("jax_num_cpu_devices", 8)
pytest.register_assert_rewrite("codec_cases", "helpers")


@pytest.fixture(autouse=True)
def quick_tests_compile_nothing(request):
    compiled = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not (compiled and request.node.get_closest_marker("quick")), f"It compiled {compiled}."


@pytest.fixture(scope="session")
def h100s():
    """2 x 8 H100s to compile for."""
    if reason := h100.missing():
        (pytest.fail if os.environ.get("REQUIRE_CUDA_COMPILER") else pytest.skip)(reason)
    return h100.devices(2, 8)


@pytest.fixture(scope="session")
def namespaces_work():
    if reason := namespaces.missing():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def ssh_folder(tmp_path_factory):
    if reason := sshd.missing():
        (pytest.fail if os.environ.get("REQUIRE_SSHD") else pytest.skip)(reason)
    return tmp_path_factory.mktemp("ssh")


@pytest.fixture(scope="session")
def ssh_port(ssh_folder):
    with sshd.serve(ssh_folder) as port:
        yield port


@pytest.fixture
def cluster(tmp_path, ssh_folder, ssh_port):
    """Options for the hosts alpha and beta, which one server on loopback plays."""
    (tmp_path / "hosts").write_text("alpha slots=4\nbeta slots=4\n")
    aliases = dict.fromkeys(["alpha", "beta"], ("127.0.0.1", ssh_port))
    return ["--hostfile", "hosts", *sshd.client_options(ssh_folder, aliases)]
