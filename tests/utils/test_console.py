from fastvar.utils.console import escape_text


def test_escape_text_escapes_terminal_controls_and_preserves_other_scripts():
    assert escape_text("a\x1b[2J\n\x9b\u2028\u202e\udce9") == r"a\x1b[2J\n\x9b\u2028\u202e\udce9"
    assert escape_text(name := "歩く\u3000é\xa0\u200c") == name
