from matplotlib.figure import Figure

from itm.views.plot_style import encode_figure, use_plot_style
from itm.views.results import escape_control_characters


def test_svg_contains_characters_missing_from_the_font():
    with use_plot_style():
        figure = Figure()
        figure.text(0, 0, "一只狗 <b>")
        assert ">一只狗 &lt;b&gt;</text>" in encode_figure(figure, "svg").decode()


def test_printable_keeps_joiners_and_escapes_other_control_characters():
    assert escape_control_characters("a\u200cb\u200dc\u202e") == "a\u200cb\u200dc" + r"\u202e"
