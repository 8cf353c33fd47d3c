"""Turns videos, sound and text into stored features, and exchanges them with other tools."""
