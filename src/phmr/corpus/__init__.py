"""The dataset: records, traits, character names, masking, splits and file formats."""
