import pytest

from phmr.corpus.names import NameMatcher
from phmr.corpus.records import Character


def make_matcher(*names):
    return NameMatcher(map(Character, names))


def test_names_match_as_whole_words_with_the_longest_alias_first():
    matcher = NameMatcher([Character("Ann", aliases=("Dr. Lee",)), Character("Lee"), Character("Will")])
    text = "Dr . Lee told Lee that Annie will meet Will"
    assert matcher.replace(text, {"Ann": "1", "Lee": "2", "Will": "3"}) == "1 told 2 that Annie will meet 3"
    assert matcher.match_exact("DR LEE") == "Ann"
    assert matcher.match_exact("Ann's mother") is None


@pytest.mark.parametrize(
    ("text", "expected_subject"),
    [
        ("A ruby rolls off and Otto picks it up", "Otto"),
        ("The small ruby falls", None),
        ("ruby hands Otto a cup", "Ruby"),
        ("A letter for ruby arrives", "Ruby"),
        ("Will Otto come?", "Otto"),
        ("Will the door hold, asks Otto.", "Otto"),
        ("Will waves to Otto", "Will"),
        ("Will, Otto and Ruby leave", "Will"),
    ],
)
def test_name_used_as_a_common_word_does_not_match(text, expected_subject):
    matcher = make_matcher("Ruby", "Will", "Otto")
    assert matcher.find_subject(text) == expected_subject
    assert matcher.find_all(text)[:1] == ([expected_subject] if expected_subject else [])


def test_first_name_matches_only_if_it_is_unique():
    matcher = make_matcher("Nora Vale", "Dr. Ivo Brandt", "The Doctor", "Ada Low", "Ada High", "Rose Hill")
    assert matcher.match_exact("NORA") == "Nora Vale"
    assert matcher.match_exact("Ivo") == "Dr. Ivo Brandt"
    assert matcher.match_exact("The") is None
    assert matcher.match_exact("Ada") is None
    assert matcher.find_all("The rose that Nora gave Ada High and Ada") == ["Nora Vale", "Ada High"]
    assert make_matcher("Nora Vale", "Nora").match_exact("Nora") == "Nora"
