import io

from kps.cli.keep_alives import REPORT_MARK, Relayed
from kps.cli.output import Console, Passage


class Terminal(io.BytesIO):
    def isatty(self):
        return True


def test_lines_stay_whole_and_redrawn_ones_keep_their_last_form():
    out, err = io.BytesIO(), io.BytesIO()
    console = Console(out, err, ["worker 0", "ps 0"], live="worker 0")
    console.write("worker 0", 0, b"\r1/2 \xe2\x94")
    console.write("ps 0", 0, b"up\r")
    console.write("ps 0", 0, b"\n")
    console.write("worker 0", 0, b"\x81\b\b\b\r2/2 \xe2\x94\x81\nno newline")
    console.write("worker 0", 1, b"bad \xff\n")
    console.write("worker 0", 0, b"")
    assert out.getvalue().decode() == "[ps 0]     up\n[worker 0] 2/2 ━\n[worker 0] no newline\n"
    assert err.getvalue() == b"[worker 0] bad \xff\n"


def test_a_terminal_shows_the_progress_bar_below_other_lines():
    out = Terminal()
    console = Console(out, out, ["a", "b"], live="a")
    console.write("a", 0, b"\r1/9")
    console.write("b", 0, b"\r1/9\rhello\n")
    shown = out.getvalue().decode().replace("\x1b[?7l", "").replace("\x1b[?7h", "")
    assert shown.split("\r\x1b[K") == ["[a] 1/9", "[b] hello\n[a] 1/9"]


def test_an_agents_report_may_be_cut_anywhere():
    stream = b"one\n\x1etwo " + REPORT_MARK + b'["report"]\n' + b"three\x1e"
    for cut in range(1, len(stream)):
        relayed = Relayed()
        reports, shown = zip(*map(relayed.split, (stream[:cut], stream[cut:], b"")), strict=True)
        assert [report for some in reports for report in some] == [b'["report"]']
        assert b"".join(shown) == b"one\n\x1etwo three\x1e"


def test_for_a_notebook_other_lines_wait_for_the_end_of_a_progress_bar():
    out = io.BytesIO()
    console = Passage(out, io.BytesIO(), ["a", "b"], "a")
    for name, data in [
        ("a", b"1/2"),
        ("b", b"x\n"),
        ("a", b"\r2/2\nnext"),
        ("b", b"y\n"),
        ("a", b""),
    ]:
        console.write(name, 0, data)
    assert out.getvalue() == b"1/2\r2/2\n[b] x\nnext\n[b] y\n"
