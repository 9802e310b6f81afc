"""Modules that most jobs need, imported once in the fork server."""

import gc
from importlib import import_module

from chariot.startup import configure_gc

configure_gc()
for name in (
    *("snakemake.iocontainers", "snakemake.logging", "pyarrow.dataset", "pyarrow.parquet"),
    *("chariot.workflow.jobs", "chariot.pipeline.groups", "chariot.validation.designs"),
):
    import_module(name)
# numba fills its registries when a process first calls compiled code.
import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()  # otherwise garbage collection in each job would copy every shared memory page
