"""Packaged presets, which `--config` takes by name."""
