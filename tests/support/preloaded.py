"""Imported by the fork server: loads the services' modules and compiled kernels once, before any fork."""

import importlib

from nextapp.stream.engine.warmup import tune_garbage_collector, warm_up
from nextapp.stream.settings import EngineSettings

for module_name in (
    "cli.serve",
    "cli.ingest",
    "cli.lookup",
    "kafka.worker.worker",
    "kafka.ingest.service",
    "kafka.lookup.service",
    "kafka.client.confluent",
):
    importlib.import_module(f"nextapp.stream.{module_name}")
for module_name in ("pytest", "support.forking"):
    importlib.import_module(module_name)
warm_up(EngineSettings(), thorough=True)
tune_garbage_collector()
