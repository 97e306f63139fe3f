"""Measures other durable runtimes on Stepline's workloads.

`launch` and `servers` run in Stepline's environment. `driver` and the modules that it loads run in
the peers' own, which has no Stepline. `work` and `pydantic_agent` run in both.
"""
