"""The HTML page that shows each episode's script next to its aligned subtitles."""

from collections.abc import Mapping, Sequence

from phmr.corpus.formats.alignments import AlignedPair, compute_aligned_fraction
from phmr.report.templates import render_template


def render_alignment_page(dataset: str, episodes: Mapping[str, Sequence[AlignedPair]]) -> str:
    """Render the page for the dataset named `dataset`, with `episodes` in ascending order of aligned fraction."""
    sorted_episodes = sorted((compute_aligned_fraction(pairs), name, pairs) for name, pairs in episodes.items())
    return render_template("alignment.jinja", dataset=dataset, episodes=sorted_episodes)
