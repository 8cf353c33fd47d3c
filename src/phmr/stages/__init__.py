"""The pipeline's stages as plain functions that do not import Prefect."""

import os

# OpenMP reads this once, when torch is imported. By default its idle threads spin 30 times as long, which makes
# training ten times slower as soon as another process competes for a core.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
