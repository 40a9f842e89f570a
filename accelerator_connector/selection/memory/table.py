"""The memory table. It is consulted only where the model is known."""

from ...tables import Refuse, Row, Table

AS_PLANNED = "as planned"
#: The table's axis for each step from the least sharding to the most -> the strategy's name.
LADDER = {"sharded_fits": "ddp_sharded", "hybrid_fits": "fsdp_hybrid", "fully_sharded_fits": "ddp_fully_sharded"}

_MOVES = {"limit": "known", "asked": "auto", "plan_fits": "no"}

# The formatter would give each axis a line of its own, and a row would no longer read as one.
# fmt: off
MEMORY = Table(
    "memory",
    "Does the model fit, and how much sharding does it need?",
    {"limit": "unknown known", "asked": "auto named", "plan_fits": "no yes", **dict.fromkeys(LADDER, "no yes")},
    [
        Row("no-limit", AS_PLANNED, "The device's memory is not known, so it decides nothing.", limit="unknown"),
        Row("fits", AS_PLANNED, "The model fits as planned.", limit="known", plan_fits="yes"),
        Row("named-too-big", AS_PLANNED, "The model may not fit, but a named strategy is never changed.",
            limit="known", asked="named", plan_fits="no"),
        Row("shard-states", "ddp_sharded",
            "The whole model with its optimizer is too big, so gradients and optimizer state are shared out.",
            **_MOVES, sharded_fits="yes"),
        Row("shard-in-a-node", "fsdp_hybrid",
            "The parameters must be shared out too. A node can hold the model, so they never cross the network.",
            **_MOVES, sharded_fits="no", hybrid_fits="yes"),
        Row("shard-everything", "ddp_fully_sharded", "The parameters must be shared out too, over all ranks.",
            **_MOVES, sharded_fits="no", hybrid_fits="no", fully_sharded_fits="yes"),
        Row("nothing-fits", Refuse("To try all the same, name a strategy."),
            "No strategy that auto chooses from fits the model.",
            **_MOVES, sharded_fits="no", hybrid_fits="no", fully_sharded_fits="no"),
    ],
)
# fmt: on
