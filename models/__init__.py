"""Torch modules: backbones, reasoners and personality predictors."""
