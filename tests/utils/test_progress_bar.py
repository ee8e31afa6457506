import sys
from types import SimpleNamespace
from unittest.mock import Mock

from fastvar.utils.progress_bar import open_progress_bar


def test_notebook_bar_updates_one_output_and_escapes_text(monkeypatch, capsys):
    display = Mock()
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=object())))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    bar = open_progress_bar("rgb", 8)
    bar.update("<b>", 3, "loss 1.0")
    bar.close()
    assert display.call_count == 1 and capsys.readouterr() == ("", "")
    assert [call.args[0]["text/html"] for call in display.return_value.update.call_args_list] == [
        '&lt;b&gt; <progress value="3" max="8"></progress> loss 1.0',
        "",
    ]


def test_redirected_output_has_no_bar(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: None))
    assert open_progress_bar("rgb", 8) is None
