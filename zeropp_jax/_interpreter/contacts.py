"""Says how the weights of an equation meet the batch, which tells a model's arrays from data."""

from collections.abc import Sequence

from jax.extend import core

from zeropp_jax._interpreter.abstract import AbstractValue, weights_in
from zeropp_jax._interpreter.actions import Island
from zeropp_jax._interpreter.usage import Contact
from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of


def contacts(
    eqn: core.JaxprEqn, operands: Sequence[AbstractValue], island: Island | None
) -> dict[int, Contact]:
    """Returns each leaf's contact. With no `island`, it is a call that hides its uses."""
    pairs = zip(operands, eqn.invars, strict=True)
    rows = {shape_of(var)[x] for x, var in pairs if isinstance(x, int)}
    found: dict[int, Contact] = {}
    for i, weight in weights_in(operands).items() if rows else ():
        shape = shape_of(eqn.invars[i])
        if island is None:
            split, is_applied = 0 if shape and shape[0] in rows else None, True
        else:
            is_table = eqn.primitive.name == "gather" and i == 0
            split, is_applied = island.operand_dims[i], is_table or has_tag(eqn, Tag.PRODUCT)
        for view in weight.views:
            # A second batch that has been multiplied by weights has lost a dimension to them.
            is_intact = all(dim or size == 1 for dim, size in zip(view.dims, shape, strict=True))
            if split is not None:
                contact = Contact.ROWS
            elif is_intact or len(weight.sources) == 1:
                contact = Contact.APPLIED if is_applied else Contact.BESIDE
            else:
                contact = (
                    Contact.NONE
                    if weight.moved_by and has_tag(weight.moved_by, Tag.PRODUCT)
                    else Contact.BESIDE
                )
            found[view.source.leaf] = max(contact, found.get(view.source.leaf, contact))
    return found
