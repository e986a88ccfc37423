"""The tables name primitives that JAX has, and describe their jaxprs as JAX builds them."""

import ast
import gc
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import zeropp_jax
from zeropp_jax._jaxpr.forwarding import forwarded
from zeropp_jax._jaxpr.higher_order import HIGHER_ORDER, Form, higher_order
from zeropp_jax._jaxpr.primitives import RULES

pytestmark = pytest.mark.quick


def compared_names():
    """Finds the strings that the interpreters compare a `name` with, beside the tables."""
    root = Path(zeropp_jax.__file__).parent
    folders = "_jaxpr", "_interpreter", "_step/microbatches"
    for path in (path for folder in folders for path in (root / folder).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and ast.unparse(node.left).split(".")[-1] == "name":
                constants = (x for x in ast.walk(node) if isinstance(x, ast.Constant))
                yield from (x.value for x in constants if isinstance(x.value, str))


def test_every_name_is_a_primitive_of_this_jax():
    """A primitive that JAX renames would otherwise fall back, or go unnoticed."""
    known = {x.name for x in gc.get_objects() if issubclass(type(x), core.Primitive)}
    compared = set(compared_names())
    assert "iota" in compared
    assert {*RULES, *HIGHER_ORDER, *compared} - known == set()


def swap(a, b):
    return b, a * 2


def with_rule(kind, define):
    f = kind(swap)
    define(f)
    return f


def in_shard_map(a, b):
    mesh = jax.sharding.AbstractMesh((2,), ("x",))
    return jax.shard_map(swap, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(a, b)


def scan(const, a, b, stack):
    return lax.scan(lambda c, x: ((c[0] + const.sum(), -c[1]), (x * 2, x)), (a, b), stack)


def loop(limit, const, a, b):
    return lax.while_loop(
        lambda c: c[0].sum() < limit, lambda c: (c[0] + const.sum(), -c[1]), (a, b)
    )


def branch(which, a, b):
    return lax.switch(which, [lambda a, b: (a * 2, b, a), lambda a, b: (a * 3, b, b)], a, b)


A, B, C, STACK = (np.ones(shape, np.float32) for shape in [2, 3, 4, (5, 6)])
# A function and its arguments, the form, and the shapes of the control, consts, carry and stacks.
CASES = {
    "cond": (branch, [np.int32(0), A, A], Form.COND, [[()], [(2,), (2,)], [], []]),
    "custom_jvp_call": (
        with_rule(jax.custom_jvp, lambda f: f.defjvps(None, None)),
        [A, B], Form.CUSTOM_DERIVATIVE, [[], [(2,), (3,)], [], []],
    ),
    "custom_vjp_call": (
        with_rule(jax.custom_vjp, lambda f: f.defvjp(swap, swap)),
        [A, B], Form.CUSTOM_DERIVATIVE, [[], [(2,), (3,)], [], []],
    ),
    "jit": (jax.jit(swap), [A, B], Form.CALL, [[], [(2,), (3,)], [], []]),
    "remat2": (jax.checkpoint(swap), [A, B], Form.REMAT, [[], [(2,), (3,)], [], []]),
    "scan": (scan, [C, A, B, STACK], Form.SCAN, [[], [(4,)], [(2,), (3,)], [(5, 6)]]),
    "shard_map": (in_shard_map, [A, B], Form.SHARD_MAP, [[], [(2,), (3,)], [], []]),
    "while": (loop, [np.float32(9), C, A, B], Form.WHILE, [[()], [(4,)], [(2,), (3,)], []]),
}  # fmt: skip


def last_equation(f, *args):
    return jax.make_jaxpr(f)(*args).eqns[-1]


def shapes(variables):
    return [x.aval.shape for x in variables]


@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_the_operands_map_to_the_jaxprs(name):
    f, args, form, groups = CASES[name]
    eqn = last_equation(f, *args)
    nested = higher_order(eqn)
    assert (eqn.primitive.name, nested.form) == (name, form)
    control, consts, carry, stacks = nested.split(shapes(eqn.invars))
    assert [control, consts, carry, stacks] == groups
    for body in nested.bodies:
        body = getattr(body, "jaxpr", body)
        assert shapes(body.invars) == [*consts, *carry, *(x[1:] for x in stacks)]
        assert shapes(body.outvars)[: len(carry)] == carry
    if nested.test:
        assert shapes(nested.test.jaxpr.invars) == [*control, *carry]


def test_what_cannot_be_built_again_is_opaque():
    by_platform = lambda x: lax.platform_dependent(x, cpu=lax.sin, default=lax.cos)  # noqa: E731
    each_to_its_end = jax.vmap(lambda x: lax.while_loop(lambda x: x < 9, lambda x: x * 2, x))
    assert all(higher_order(last_equation(f, A)).is_opaque for f in (by_platform, each_to_its_end))
    assert not higher_order(last_equation(loop, np.float32(9), C, A, B)).is_opaque


def test_a_result_is_forwarded_only_if_it_is_always_the_same_operand():
    def swapping(a, b):
        return lax.scan(lambda c, _: (c[::-1], None), (a, b), length=3)

    transposed = jax.checkpoint(lambda x: (x.T, x.T.T))
    assert forwarded(last_equation(transposed, np.eye(2, dtype=np.float32))) == {1: 0}
    assert forwarded(last_equation(swapping, A, A)) == {}
    branches = list(map(jax.checkpoint, [lambda a, b: (b, a), lambda a, b: (b, b)]))
    either = last_equation(lambda i, *xs: lax.switch(i, branches, *xs), np.int32(0), A, A)
    assert forwarded(either) == {0: 2}
    custom = last_equation(CASES["custom_vjp_call"][0], A, B)
    assert (forwarded(custom), forwarded(custom, by_value=True)) == ({}, {0: 1})
