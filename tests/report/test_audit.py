"""`audit` lists a compiled step's collectives, as an independent count finds them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import zeropp_jax as zpp
from helpers import compile_step, mesh_of, mlp, mlp_loss, normal
from lib import hlo, techniques
from zeropp_jax._report.hlo_text import Instruction


def counted(compiled):
    found = hlo.collectives(compiled, 4, rings=True)
    return sum(x.cross_node for x in found), sum(x.in_node for x in found)


def test_a_planned_step_is_what_the_report_says():
    zero, (params, x) = zpp.Zero.plus_plus(mesh_of()), mlp()
    arguments = zero.abstract(params), zero.shard_batch(x)
    audit = zero.audit(zero.value_and_grad(mlp_loss, microbatches=3), *arguments)
    want = counted(compile_step(zero, mlp_loss, *arguments, microbatches=3))
    assert (audit.cross_node_bytes, audit.in_node_bytes) == pytest.approx(want, abs=8)
    planned = zero.report(mlp_loss, *arguments, microbatches=3).cross_node_bytes
    assert audit.cross_node_bytes - audit.unplanned_bytes == pytest.approx(planned, rel=0.002)
    assert 0 < audit.unplanned_bytes < 100  # The loss.


def test_it_names_the_line_of_a_loss_that_moves_rows_between_devices():
    zero, x = zpp.Zero.plus_plus(mesh_of(), strict=True), normal((64, techniques.STEPS, 128))
    arguments = zero.abstract(techniques.PLAIN.init(jax.random.key(0), 128)), zero.shard_batch(x)
    moving, staying = map(techniques.chunked, (techniques.by_tokens, techniques.by_sequence))
    audit = zero.audit(zero.value_and_grad(moving.loss), *arguments)
    want = counted(compile_step(zero, moving.loss, *arguments))
    assert audit.cross_node_bytes == pytest.approx(want[0], rel=0.001)
    assert audit.unplanned_bytes > audit.cross_node_bytes / 2
    assert [x.planned for x in audit.collectives] == sorted(x.planned for x in audit.collectives)
    file, line = audit.collectives[0].source.rsplit(":", 1)
    text = inspect.getsource(techniques).splitlines()[int(line) - 1]
    assert file == techniques.__file__
    assert "lax.scan(" in text or "reshape(CHUNKS" in text
    first_row = str(audit).splitlines()[3]
    assert first_row.startswith("unplanned")
    assert "techniques.py:" in first_row
    assert zero.audit(zero.value_and_grad(staying.loss), *arguments).unplanned_bytes < 100


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit], ids=["plain", "nnx.jit"])
def test_an_nnx_step_with_its_optimizer_is_not_run(jit):
    zero = zpp.Zero.plus_plus(mesh_of())
    model = zero.init(lambda: nnx.Linear(256, 256, use_bias=False, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, zero.shard_optimizer(optax.contrib.muon(0.1)), wrt=nnx.Param)

    def step(model, optimizer, *, x):
        optimizer.update(model, zero.value_and_grad(lambda m, x: jnp.sin(m(x)).sum())(model, x)[1])

    audit = zero.audit(jit(step), model, optimizer, x=zero.shard_batch(normal((8, 256))))
    assert audit.unplanned_bytes == pytest.approx(256 * 256 * 4 / 2, rel=0.01)
    assert audit.collectives[0].source == f"{__file__}:{step.__code__.co_firstlineno + 1}"
    assert optimizer.step[...] == 0


def test_branches_and_loops_of_unknown_length_count_once_and_are_marked():
    zero = zpp.Zero(mesh_of())
    x = zero.shard_batch(normal((8, 1024)))

    def f(x, count):
        centred = lambda x: x - x.mean(0)  # noqa: E731
        x = lax.fori_loop(0, count, lambda _, x: centred(x), x)
        return lax.cond(count > 1, centred, lambda x: x - x.max(0), x)

    audit = zero.audit(f, x, np.int32(3))
    assert [(x.kind, x.times, x.conditional) for x in audit.collectives] == [
        ("all-reduce", 1, True)
    ] * 2
    assert audit.cross_node_bytes == 2 * 1024 * 4 * 2 * 7 / 8
    assert "?" in str(audit)


def test_nodes_follow_the_devices_and_not_their_numbers():
    zero = zpp.Zero(mesh_of())
    mesh = jax.sharding.Mesh(zero.mesh.devices.T, ("local", "node"))
    x = jax.device_put(normal((4, 1024)), jax.NamedSharding(mesh, jax.P("local")))
    audit = zero.audit(lambda x: x.sum(0), x)
    assert (audit.cross_node_bytes, audit.in_node_bytes) == (0, 4 * 1024 * 4 * 2 * 3 / 4)
    with pytest.raises(ValueError, match="not in this plan's mesh"):
        zpp.Zero(mesh_of("2x2")).audit(lambda x: x.sum(0), x)


def test_one_device_has_nothing_to_list():
    zero = zpp.Zero(mesh_of("1x1"))
    audit = zero.audit(zero.value_and_grad(mlp_loss), *mlp())
    assert (audit.cross_node_bytes, str(audit)) == (0, "No collectives")
    with pytest.raises(ValueError, match="pass the step's function"):
        zero.audit(mlp())


@pytest.mark.slow
def test_a_step_for_h100s_with_asynchronous_collectives_and_peeled_loops(h100s):
    def loss(ws, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return jnp.var(lax.scan(layer, x, ws)[0].astype(jnp.float32), axis=0).sum()

    zero = zpp.Zero(zpp.make_mesh(8, h100s), compute_dtype=jnp.bfloat16)
    ws = zero.abstract(jax.ShapeDtypeStruct((6, 1024, 1024), jnp.float32))
    rows = jax.NamedSharding(zero.mesh, jax.P(("node", "local")))
    x = jax.ShapeDtypeStruct((256, 1024), jnp.bfloat16, sharding=rows)
    found = hlo.collectives(compile_step(zero, loss, ws, x), 8, rings=True)
    audit = zero.audit(zero.value_and_grad(loss), ws, x)
    assert audit.cross_node_bytes == pytest.approx(sum(x.cross_node for x in found), rel=1e-4)
    assert audit.unplanned_bytes < audit.cross_node_bytes / 100
    assert not any(x.conditional for x in audit.collectives)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("{}", [list(range(8))]),
        ("[2,4]<=[4,2]T(1,0)", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("mesh['node'=2,'local'=4] {'node'}", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("mesh['node'=2,'local'=4] {'local':(2)2}", [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ("mesh['node'=2,'local'=4] {'node','local':(1)2}", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("mesh['x'=8] {'x':(1)2,'x':(4)2}", [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", [[0, 4], [1, 5], [2, 6], [3, 7]]),
    ],
)
def test_both_counts_read_every_form_of_groups(text, want):
    rest = f"%x), channel_id=1, replica_groups={text}, dimensions={{0}}"
    for groups in Instruction("y", "f32[8]", "all-gather", rest).groups(8), hlo._groups(rest, 8):
        assert sorted(map(sorted, groups)) == want
