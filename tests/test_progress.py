import pytest

from tosaic.progress import shown, track


@pytest.mark.parametrize(
    ("enabled", "terminal", "drawn"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_bars_are_drawn_only_on_request_and_on_a_terminal(
    capsys, monkeypatch, enabled, terminal, drawn
):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with shown(enabled), shown(enabled):
        items = [(a, b) for a in track("xy", "[/outer]") for b in track(iter("z"), "inner")]
    out, err = capsys.readouterr()
    assert items == [("x", "z"), ("y", "z")]
    assert out == ""
    assert "[/outer]" in err if drawn else err == ""
