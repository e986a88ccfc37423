"""Splitting operands as a primitive's rule says, applying it and concatenating gives the whole.

The quick tests compile nothing: they take each equation from a trace, and apply it in NumPy. One
more test applies JAX's own primitives, and so checks what the NumPy versions take for granted.
"""

import functools
import itertools
import string
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ad_checkpoint, lax
from jax.interpreters import ad

from zeropp_jax._jaxpr.primitives import RULES, parallel_dims, rules_of, summed_dims


class Case(NamedTuple):
    """A function whose last equation is the primitive, and the dimensions its rule must find."""

    f: Callable
    operands: list
    dims: set[int]


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def bools(*shape):
    return jax.ShapeDtypeStruct(shape, np.bool)


def each(names, make):
    return {name: [make(name)] for name in names.split()}


def in_lax(operands, dims, *args, prefix=""):
    return lambda name: Case(lambda *xs: getattr(lax, prefix + name)(*xs, *args), operands, dims)


def convolution(layout, **options):
    return lambda x, w: lax.conv_general_dilated(
        x, w, (1,), "VALID", dimension_numbers=layout, **options
    )


def gather(*numbers, sizes, **batching):
    numbers = lax.GatherDimensionNumbers(*numbers, **batching)
    return lambda x, i: lax.gather(x, i, numbers, sizes, mode="clip")


def on_one_device(place, axis_type=jax.sharding.AxisType.Auto):
    mesh = jax.make_mesh((1,), ("x",), (axis_type,), devices=jax.devices()[:1])
    return Case(lambda x: place(x, jax.NamedSharding(mesh, jax.P())), [floats(3, 2)], {0, 1})


X, CUBE, BOTH = [floats(3, 2)], [floats(3, 3, 3)], {0, 1}  # Equal sizes hide no wrong dimension.
PAIR, INT_PAIR = [floats(3, 2), floats(1, 2)], [ints(3, 1), ints(3, 2)]
CASES = {
    **each(
        """
        abs acos acosh asin asinh atan atanh cbrt ceil conj cos cosh erf erf_inv erfc exp exp2 expm1
        floor is_finite lgamma log log1p logistic neg round rsqrt sign sin sinh sqrt square tan tanh
        """,
        in_lax(X, BOTH),
    ),
    **each("add atan2 div eq ge gt le lt max min mul ne pow rem sub", in_lax(PAIR, BOTH)),
    **each("and or xor", in_lax(INT_PAIR, BOTH, prefix="bitwise_")),
    **each("shift_left shift_right_arithmetic shift_right_logical", in_lax(INT_PAIR, BOTH)),
    "add_any": [Case(ad.add_jaxvals_p.bind, X * 2, BOTH)],
    "clamp": [Case(lax.clamp, [floats(), *X * 2], BOTH)],
    "convert_element_type": [Case(lambda x: x.astype(np.float16), X, BOTH)],
    "copy": [Case(jnp.copy, X, BOTH)],
    "device_put": [
        Case(jax.device_put, X, BOTH),
        Case(lambda *xs: jax.device_put(xs), [floats(3, 2), floats(4)], set()),
    ],
    "integer_pow": [Case(lambda x: x**3, X, BOTH)],
    "name": [Case(lambda x: ad_checkpoint.checkpoint_name(x, "x"), X, BOTH)],
    "not": [Case(lax.bitwise_not, [bools(3, 2)], BOTH)],
    "real": [Case(lambda x: lax.real(lax.complex(x, x)), X, BOTH)],
    "reduce_precision": [Case(lambda x: lax.reduce_precision(x, 5, 2), X, BOTH)],
    "reshard": [on_one_device(jax.reshard, jax.sharding.AxisType.Explicit)],
    "select_n": [Case(lax.select_n, [which, *X * 2], BOTH) for which in (bools(), bools(3, 2))],
    "sharding_constraint": [on_one_device(lax.with_sharding_constraint)],
    "stop_gradient": [Case(lax.stop_gradient, X, BOTH)],
    **each("argmax argmin", in_lax(CUBE, BOTH, 1, np.int32)),
    **each("reduce_and reduce_or", in_lax([ints(3, 3, 3)], BOTH, (0,))),
    **each("reduce_max reduce_min reduce_prod", in_lax(CUBE, BOTH, (1,))),
    "reduce_sum": [Case(lambda x: x.sum((0, 2)), CUBE, {0}), Case(lambda x: x.sum(0), CUBE, BOTH)],
    **each("cumlogsumexp cummax cummin cumprod cumsum", in_lax(CUBE, {0, 2}, 1)),
    "conv_general_dilated": [
        Case(convolution(("NCW", "OIW", "NCW")), [floats(4, 4, 4), floats(4, 4, 2)], {0}),
        Case(convolution(("WNC", "WIO", "CWN")), [floats(4, 4, 4), floats(2, 4, 4)], {2}),
        Case(
            convolution(("NCW", "OIW", "NCW"), batch_group_count=2),
            [floats(4, 4, 4), floats(4, 4, 2)],
            set(),
        ),
    ],
    "dot_general": [
        Case(jnp.dot, [floats(3, 3), floats(3, 3)], BOTH),
        Case(lambda x, y: lax.dot_general(x, y, (([0], [2]), ([2], [1]))), CUBE * 2, {0, 1, 2}),
    ],
    "ragged_dot_general": [Case(lax.ragged_dot, [floats(7, 3), floats(3, 3, 2), ints(3)], {0})],
    "broadcast_in_dim": [
        Case(lambda x: lax.broadcast_in_dim(x, (3, 3, 3), (1, 2)), [floats(3, 1)], {0, 1, 2})
    ],
    "concatenate": [Case(lambda *xs: lax.concatenate(xs, 1), CUBE * 2, {0, 2})],
    "dynamic_slice": [
        Case(lambda x, *i: lax.dynamic_slice(x, i, (3, 2, 3)), [*CUBE, *[ints()] * 3], {0, 2})
    ],
    "gather": [
        Case(gather((2,), (0,), (0,), sizes=(1, 3)), [floats(3, 3), ints(3, 3, 1)], {0, 1, 2}),
        Case(gather((0, 2), (1,), (1,), sizes=(3, 1, 2)), [*CUBE, ints(3, 1)], {0, 1}),
        Case(gather((1,), (), (0,), sizes=(3,)), [floats(3), ints(3, 1)], {0}),
        Case(
            gather(
                (), (0,), (0,), sizes=(1, 1), operand_batching_dims=(1,),
                start_indices_batching_dims=(0,),
            ),
            [floats(3, 3), ints(3, 3, 1)],
            BOTH,
        ),
    ],
    "pad": [
        Case(lambda x, y: lax.pad(x, y, [(0, 0, 0), (1, -1, 0), (0, 0, 1)]), [*CUBE, floats()], {0})
    ],
    "reshape": [
        Case(lambda x: x.reshape(2, 6, 2), [floats(2, 2, 3, 2)], {0, 2}),
        Case(lambda x: x.reshape(2, 1, 3), [floats(2, 3)], {0, 1, 2}),
        Case(lambda x: x.reshape(3, 2), [floats(2, 3)], set()),
        Case(lambda x: lax.reshape(x, (3, 9), (1, 0, 2)), CUBE, set()),
    ],
    "rev": [Case(lambda x: lax.rev(x, (1,)), CUBE, {0, 2})],
    "slice": [
        Case(lambda x: lax.slice(x, (0, 1, 0), (3, 3, 3)), CUBE, {0, 2}),
        Case(lambda x: lax.slice(x, (0, 0, 0), (3, 3, 3), (2, 1, 1)), CUBE, {1, 2}),
    ],
    "split": [Case(lambda x: lax.split(x, (2, 1), 1), CUBE, {0, 2})],
    "squeeze": [Case(lambda x: lax.squeeze(x, (1,)), [floats(3, 1, 3)], BOTH)],
    "stack": [Case(lambda *xs: jnp.stack(xs, 1), [floats(3, 3)] * 3, {0, 2})],
    "tile": [Case(lambda x: lax.tile(x, (1, 3, 2)), [floats(3, 1, 3)], BOTH)],
    "transpose": [Case(lambda x: x.transpose(2, 0, 1), CUBE, {0, 1, 2})],
    "triangular_solve": [
        Case(functools.partial(lax.linalg.triangular_solve, left_side=left),
             [floats(3, 2, 2)] * 2, {0, 1 + left})
        for left in (False, True)
    ],
    "unstack": [Case(lambda x: jnp.unstack(x, axis=1), CUBE, BOTH)],
}  # fmt: skip
ALL = [(name, i) for name, cases in CASES.items() for i in range(len(cases))]


@functools.cache
def equation(name, i):
    case = CASES[name][i]
    eqn = jax.make_jaxpr(case.f)(*case.operands).eqns[-1]
    while eqn.primitive.name == "jit":
        eqn = eqn.params["jaxpr"].eqns[-1]
    assert eqn.primitive.name == name
    return eqn


def random_operands(eqn, seed=0):
    rng = np.random.default_rng(seed)

    def draw(aval):
        if np.issubdtype(aval.dtype, np.inexact):
            return rng.uniform(0.1, 0.9, aval.shape) + (eqn.primitive.name == "acosh")
        return rng.integers(2 if aval.dtype == np.bool else 3, size=aval.shape)

    return [np.asarray(draw(x.aval), x.aval.dtype) for x in eqn.invars]


def in_parts(apply, eqn, operands, dim):
    """Applies an equation to the first entry along `dim` of its results, and then to the rest."""
    results = []
    for start, stop in itertools.pairwise([0, 1, eqn.outvars[0].aval.shape[dim]]):
        parts = [
            x if d is None else x[(slice(None),) * d + (slice(start, stop),)]
            for x, d in zip(operands, parallel_dims(eqn)[dim], strict=True)
        ]
        if eqn.primitive.name == "ragged_dot_general":  # An island counts its own rows.
            groups = np.repeat(np.arange(len(parts[2])), parts[2])
            parts[2] = np.bincount(groups[start:stop], minlength=len(parts[2])).astype(np.int32)
        params = eqn.params | rules_of(eqn).resize(eqn.params, dim, stop - start)
        results.append(apply(eqn.primitive, parts, params))
    return results


def split_dims(eqn):
    return [dim for dim in parallel_dims(eqn) if eqn.outvars[0].aval.shape[dim] > 1]


def assert_parts_make_whole(parts, whole, dim, name):
    for pieces, want in zip(zip(*parts, strict=True), whole, strict=True):
        got = np.concatenate(pieces, dim)
        assert got.shape == want.shape, name
        np.testing.assert_allclose(got, want, rtol=1e-5, equal_nan=False, err_msg=name)


def numpy_dot(x, y, *, dimension_numbers, **_):
    contracted, shared = (list(zip(*dims, strict=True)) for dims in dimension_numbers)
    left, right = list(string.ascii_lowercase[: x.ndim]), list(string.ascii_uppercase[: y.ndim])
    for a, b in contracted + shared:
        right[b] = left[a]
    out = [left[a] for a, _ in shared] + [a for a in left + right if (left + right).count(a) == 1]
    return np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(out)}", x, y)


def numpy_ragged_dot(x, w, sizes, **_):
    groups = np.searchsorted(np.cumsum(sizes), np.arange(len(x)), side="right")
    return np.einsum("ni,nio->no", x, np.concatenate([w, 0 * w[:1]])[groups])


def numpy_convolution(x, w, *, dimension_numbers, **_):
    x, w = x.transpose(dimension_numbers.lhs_spec), w.transpose(dimension_numbers.rhs_spec)
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2], 2)
    return np.einsum("ncwk,ock->now", windows, w).transpose(np.argsort(dimension_numbers.out_spec))


def numpy_window(x, starts, sizes):
    assert np.all(np.less_equal(sizes, x.shape))
    starts = np.clip(starts, 0, np.subtract(x.shape, sizes))
    return x[tuple(map(slice, starts, starts + sizes))]


def numpy_gather(x, indices, *, dimension_numbers, slice_sizes, **_):
    numbers, windows = dimension_numbers, []
    for at in np.ndindex(indices.shape[:-1]):
        starts = np.zeros(x.ndim, int)
        starts[list(numbers.start_index_map)] = indices[at]
        starts[list(numbers.operand_batching_dims)] = [
            at[dim] for dim in numbers.start_indices_batching_dims
        ]
        window = numpy_window(x, starts, slice_sizes)
        windows.append(window.squeeze(numbers.collapsed_slice_dims + numbers.operand_batching_dims))
    out = np.reshape(windows, indices.shape[:-1] + windows[0].shape)
    return np.moveaxis(out, range(indices.ndim - 1, out.ndim), numbers.offset_dims)


def numpy_pad(x, value, *, padding_config):
    for dim, (low, high, between) in enumerate(padding_config):
        x, places = np.moveaxis(x, dim, 0), low + np.arange(x.shape[dim]) * (between + 1)
        out = np.full((places[-1] + 1 + high, *x.shape[1:]), value)
        inside = (places >= 0) & (places < len(out))
        out[places[inside]] = x[inside]
        x = np.moveaxis(out, 0, dim)
    return x


def numpy_broadcast(x, *, shape, broadcast_dimensions, **_):
    new = [dim for dim in range(len(shape)) if dim not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def numpy_slice(x, *, start_indices, limit_indices, strides):
    assert np.all(np.less_equal(limit_indices, x.shape))
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


NUMPY = {
    "broadcast_in_dim": numpy_broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "conv_general_dilated": numpy_convolution,
    "dot_general": numpy_dot,
    "dynamic_slice": lambda x, *starts, slice_sizes: numpy_window(x, starts, slice_sizes),
    "gather": numpy_gather,
    "pad": numpy_pad,
    "ragged_dot_general": numpy_ragged_dot,
    "reshape": lambda x, *, new_sizes, **_: x.reshape(new_sizes),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": numpy_slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes[:-1]), axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "triangular_solve": lambda a, b, *, left_side, **_: (
        np.linalg.solve(np.triu(a), b) if left_side else b @ np.linalg.inv(np.triu(a))
    ),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
}


def in_numpy(primitive, operands, params):
    """Applies a primitive. In a reduction or elementwise one, a sum stands for the arithmetic."""
    if primitive.name in NUMPY:
        out = NUMPY[primitive.name](*operands, **params)
    elif "axes" in params:
        out = operands[0].sum(params["axes"])
    elif "axis" in params:
        out = operands[0].cumsum(params["axis"])
    else:
        out = sum(x * 10.0**i for i, x in enumerate(operands))
    return out if isinstance(out, list) else [out]


def in_jax(primitive, operands, params):
    out = primitive.bind(*operands, **params)
    return out if primitive.multiple_results else [out]


@pytest.mark.quick
def test_every_rule_has_a_case():
    assert set(CASES) == {name for name, rules in RULES.items() if rules.parallel}


@pytest.mark.quick
@pytest.mark.parametrize(("name", "i"), ALL)
def test_the_parts_make_the_whole_in_numpy(name, i):
    eqn = equation(name, i)
    operands = random_operands(eqn)
    for dim in split_dims(eqn):
        whole = in_numpy(eqn.primitive, operands, eqn.params)
        assert [x.shape for x in whole] == [x.aval.shape for x in eqn.outvars]
        assert_parts_make_whole(in_parts(in_numpy, eqn, operands, dim), whole, dim, name)
    assert set(parallel_dims(eqn)) == CASES[name][i].dims


def test_the_parts_make_the_whole_in_jax_and_linear_operands_are_linear():
    def run(eqn):
        xs, others = random_operands(eqn), random_operands(eqn, seed=1)
        found = {"whole": in_jax(eqn.primitive, xs, eqn.params)}
        found["parts"] = {dim: in_parts(in_jax, eqn, xs, dim) for dim in split_dims(eqn)}
        if linear := range(len(xs))[rules_of(eqn).linear]:
            ys = [others[i] if i in linear else x for i, x in enumerate(xs)]
            mix = [x - 2 * ys[i] if i in linear else x for i, x in enumerate(xs)]
            found["linear"] = [in_jax(eqn.primitive, x, eqn.params)[0] for x in (ys, mix)]
        return found

    # A placement on a mesh cannot share a program with the others.
    eqns = [equation(*case) for case in ALL if case[0] not in ("reshard", "sharding_constraint")]
    for eqn, found in zip(
        eqns, jax.device_get(jax.jit(lambda: list(map(run, eqns)))()), strict=True
    ):
        name, whole = eqn.primitive.name, found["whole"]
        for dim, parts in found["parts"].items():
            assert_parts_make_whole(parts, whole, dim, name)
        if name in NUMPY and found["parts"]:
            truth = in_numpy(eqn.primitive, random_operands(eqn), eqn.params)
            np.testing.assert_allclose(whole[0], truth[0], rtol=1e-5, atol=1e-6, err_msg=name)
        if "linear" in found:
            other, mixed = found["linear"]
            np.testing.assert_allclose(mixed, whole[0] - 2 * other, atol=2e-3, err_msg=name)


def scatter_rows(x, rows, updates):
    return x.at[rows].add(updates)


SUMS = {
    "reduce_sum": (lambda x: x.sum((0, 2)), [(4, 3, 2)], 2),
    "dot_general": (functools.partial(jnp.einsum, "bik,bkij->bj"), [(3, 4, 2), (3, 2, 4, 5)], 2),
    "conv_general_dilated": (lambda x, w: lax.conv(x, w, (1,), "SAME"), [(2, 4, 5), (3, 4, 3)], 1),
    "scatter-add": (scatter_rows, [(3, 5), np.zeros((4, 2), np.int32), (4, 2, 5)], 2),
}


@pytest.mark.parametrize("name", SUMS)
def test_the_terms_of_a_sum_add_up_to_the_whole(name):
    f, operands, count = SUMS[name]
    operands = [np.zeros(x, np.float32) if isinstance(x, tuple) else x for x in operands]
    eqn = next(x for x in jax.make_jaxpr(f)(*operands).eqns if x.primitive.name == name)
    operands = random_operands(eqn)
    (whole,) = in_jax(eqn.primitive, operands, eqn.params)
    assert len(summed_dims(eqn)) == count
    for dims in summed_dims(eqn):
        pairs = zip(operands, dims, strict=True)
        halves = zip(
            *([x, 0 * x] if d is None else np.split(x, 2, d) for x, d in pairs), strict=True
        )
        terms = [in_jax(eqn.primitive, half, eqn.params)[0] for half in halves]
        np.testing.assert_allclose(sum(terms), whole, rtol=1e-5)
