from phmr.core.text import format_count, normalize_text


def test_format_count_pluralizes_the_noun():
    assert [format_count(count, "group") for count in (0, 1, 1200)] == ["0 groups", "1 group", "1,200 groups"]
    assert [format_count(count, "clip has", "clips have") for count in (1, 2)] == ["1 clip has", "2 clips have"]


def test_normalize_text_drops_control_characters_and_keeps_word_boundaries():
    assert (
        normalize_text("\x1b]0;Ann\x07 wa\x7fves\x0cand\x85\x1b[1mgrins\x9b\tnow\r\n") == "]0;Ann waves and grins now"
    )
