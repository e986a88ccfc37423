"""Picks or refuses a back end while a program is lowered, since only then is its device known."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels._cards import obstacle

Function = Callable[..., Any]


def refuse(implementation: str, reason: str) -> NoReturn:
    """Raises the error for a back end that was asked for by name, and cannot run."""
    raise ValueError(
        f"implementation={implementation!r} cannot run here: {reason}. Use 'xla', or None to "
        "choose by platform."
    )


def _card(context: mlir.LoweringRuleContext) -> Any | None:
    """Finds a GPU of the kind that is being compiled for. An export has none."""
    backend: Any = context.module_context.backend
    named = jax.sharding.get_abstract_mesh().abstract_device
    cards = [x for x in (backend.devices() if backend else ()) if x.platform == "gpu"]
    alike = (x for x in cards if named and x.device_kind == named.device_kind)
    return next(alike, cards[0] if cards else None)


def _guard(implementation: str, platform: str, rule: Function, reason: str) -> Function:
    """Makes an identity that is lowered by `rule` for one platform, and raises for any other."""
    primitive = Primitive(f"{implementation}_guard")
    primitive.def_abstract_eval(lambda x: x)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda *_: refuse(implementation, reason))
    mlir.register_lowering(primitive, rule, platform=platform)
    return functools.partial(jax.tree.map, primitive.bind)


def _on_tested_card(context: mlir.LoweringRuleContext, x: Any) -> list[Any]:
    if (card := _card(context)) and (reason := obstacle(card)):
        refuse("mosaic_gpu", reason)
    return [x]


needs_gpu = _guard("mosaic_gpu", "cuda", _on_tested_card, "it needs an NVIDIA GPU")
needs_tpu = _guard(
    "mosaic_tpu", "tpu", lambda _, x: [x], "it needs a TPU, or Pallas's TPU interpret mode"
)


def kernel_or_xla(kernel: Function, xla: Function, *operands: Any) -> Any:
    """Runs `kernel(*operands)` on a GPU that has passed its test, and else `xla(*operands)`.

    Unlike under `lax.platform_dependent`, `kernel` is not even traced for any other device.
    """
    arrays, tree = jax.tree.flatten(operands)

    def flat(f: Function) -> Function:
        return lambda *arrays: jax.tree.leaves(f(*jax.tree.unflatten(tree, arrays)))

    results = _choice.bind(*arrays, kernel=flat(kernel), xla=flat(xla))
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(xla, *operands)), results)


def _lower(context: mlir.LoweringRuleContext, *arrays: Any, kernel: Function, xla: Function) -> Any:
    card = _card(context)
    return mlir.lower_fun(kernel if card and not obstacle(card) else xla)(context, *arrays)


def _batch(_: Any, arrays: Any, dims: Any, **functions: Function) -> Any:
    if all(dim is None for dim in dims):
        results = _choice.bind(*arrays, **functions)
        return results, [None] * len(results)
    results = _choice.bind(*arrays, **{k: jax.vmap(f, tuple(dims)) for k, f in functions.items()})
    return results, [0] * len(results)


def _differentiate(arrays: Any, tangents: Any, *, kernel: Function, xla: Function) -> Any:
    return jax.jvp(xla, list(arrays), list(map(ad.instantiate_zeros, tangents)))


_choice = Primitive("kernel_or_xla")
_choice.multiple_results = True
_choice.def_impl(lambda *arrays, kernel, xla: xla(*arrays))
_choice.def_abstract_eval(lambda *types, kernel, xla: jax.make_jaxpr(xla)(*types).out_avals)
batching.fancy_primitive_batchers[_choice] = _batch
ad.primitive_jvps[_choice] = _differentiate
mlir.register_lowering(_choice, _lower, platform="cuda")
mlir.register_lowering(_choice, mlir.lower_fun(lambda *arrays, kernel, xla: xla(*arrays)))
