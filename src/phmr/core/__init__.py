"""Utilities for every layer: errors, settings, hashing, atomic writes, progress, devices and plugins."""
