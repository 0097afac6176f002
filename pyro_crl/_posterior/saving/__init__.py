"""The saved form of a posterior: one safetensors file. ``docs/format.md`` describes it."""
