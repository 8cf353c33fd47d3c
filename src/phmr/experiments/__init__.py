"""Conditions, the plan, training jobs, their results, saved models and promotion."""
