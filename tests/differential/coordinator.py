"""Runs the real coordinator, but replaces each plan's engine options with those in the file $ENGINE_OPTIONS_PATH.

The planner chooses most of those options from the free memory and from what each GPU supports, which a test on CPUs
cannot arrange. While the file does not exist, the planner's own choice stands.
"""

import dataclasses
import json
import os
from pathlib import Path

from msgspec.structs import replace

from coordinator import daemon
from coordinator.cli import app as cli
from coordinator.planning.speculative_planner import SpeculativePlanner
from worker.protocol.layout import ContextConfig

_create_planner = daemon.create_llama_planner


def _force_options(plan):
    options_path = Path(os.environ["ENGINE_OPTIONS_PATH"])
    if not options_path.exists():
        return plan
    options = json.loads(options_path.read_text())
    config = ContextConfig(**options["context_config"])
    budgets = {
        node: int(size * options["checkpoint_budget_fraction"]) for node, size in plan.checkpoint_budgets.items()
    }
    return dataclasses.replace(
        plan,
        context_config=config,
        layout=replace(plan.layout, output_on_ranks=options["output_on_ranks"], has_head_shard=config.engine_count > 1),
        checkpoint_budgets=budgets,
    )


def _create_forcing_planner(*arguments):
    planner = _create_planner(*arguments)
    make_plan = planner.create_plan

    async def make_forced_plan(*arguments):
        plan = await make_plan(*arguments)
        for variant in (
            (planner._with_draft, planner._without_draft) if isinstance(planner, SpeculativePlanner) else (planner,)
        ):
            # The planner measures plain attention only once a GPU lacks flash attention.
            await variant.memory_estimator.measure_samples("plain")
        return _force_options(plan)

    planner.create_plan = make_forced_plan
    return planner


if __name__ == "__main__":
    daemon.create_llama_planner = _create_forcing_planner
    cli.main()
