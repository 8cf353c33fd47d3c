from pathlib import Path

from phmr.corpus.formats.episodes import EpisodeMatcher


def test_file_does_not_match_an_episode_of_a_show_with_a_longer_title():
    matcher = EpisodeMatcher(["Star Trek Voyager S01E01", "The Office (US) S01E02"])
    assert matcher.match(Path("Star.Trek.1x01.srt")) is None
    assert matcher.match(Path("office.1x02.srt")) == "The Office (US) S01E02"
    assert matcher.match(Path("1x02.srt")) == "The Office (US) S01E02"
