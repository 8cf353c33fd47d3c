"""Build datasets from TVQA, scripts, subtitles, notes and speech, and generate their questions."""
