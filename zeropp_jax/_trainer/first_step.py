"""What a trainer checks before it first runs a compiled step."""

from zeropp_jax._errors import announce, warn
from zeropp_jax._plan import Plan
from zeropp_jax._report.audit import Audit
from zeropp_jax._tables import as_bytes

# Unplanned traffic is large if it is above both this share of the planned, and these bytes.
_UNPLANNED_SHARE, _UNPLANNED_BYTES = 0.25, 2**14


def check_batch_size(rows: int | None, wanted: int | None) -> None:
    if wanted and rows and rows != wanted:
        warn(
            f"The config's batch has {wanted} rows, but this one has {rows} in all processes "
            "together. Unlike DeepSpeed's, a step takes all its micro-batches."
        )


def check_traffic(plan: Plan, audit: Audit, rows: int | None) -> None:
    """Warns, or raises if the plan is strict, if much of a step's traffic is not the plan's."""
    planned = audit.cross_node_bytes - audit.unplanned_bytes
    if audit.unplanned_bytes <= max(_UNPLANNED_SHARE * planned, _UNPLANNED_BYTES):
        return
    table = str(Audit(tuple(x for x in audit.collectives if not x.planned))).splitlines()[2:8]
    remedy = (
        "Change those lines so that they mix no rows of different devices. For a teacher, freeze "
        "it among the parameters, and for Muon, use replica_axis."
    )
    if rows and rows % (devices := plan.mesh_info.size):
        remedy = f"The batch has {rows} rows: use a multiple of the {devices} devices."
    title = (
        f"Beside the plan's {as_bytes(planned)}, each step sends {as_bytes(audit.unplanned_bytes)} "
        "into a node, which are not compressed:"
    )
    announce("\n  ".join([title, *table]) + f"\n{remedy}", strict=plan.strict)
