"""How pages are staged, and that the check finds each fault. `make site` checks the real pages."""

import nbformat
import pytest
from build_site import sidebar, stage_notebook
from check_site import problems
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

WIDGET = {"application/vnd.jupyter.widget-view+json": {"model_id": "0"}, "text/plain": "VBox()"}
SOUND = """
<a href="docs/runs.html#stages">a</a> <a href="https://example.org/">b</a> <img src="a%20b.png">
<math><annotation>\\frac12</annotation></math> <code>$HOME/$USER \\n</code> from $5 to $10
"""


@pytest.mark.parametrize(
    ("html", "problem"),
    [
        ('<a href="docs/runs.md">', "broken link docs/runs.md"),
        ('<a href="docs/">', "broken link docs/"),
        ('<a href="../outside.html">', "broken link ../outside.html"),
        ('<a href="docs/runs.html#stage">', "missing anchor docs/runs.html#stage"),
        ('<a href="#stages">', "missing anchor #stages"),
        ('<img src="b.png">', "missing image b.png"),
        ('<script src="https://example.org/a.js"></script>', "needs the network"),
        ('<p><span class="math inline">$\\frac{1$</span>', "unrendered formula"),
        ('<p><span class="math inline">\\(x\\)</span>', "unrendered formula"),
        ("<p>where $x^2 $ is", "unrendered formula"),
        ("<p>$$ a = b", "unrendered formula"),
    ],
)
def test_each_fault_is_found_and_nothing_else(tmp_path, html, problem):
    site = tmp_path / "site"
    (site / "docs").mkdir(parents=True)
    (tmp_path / "outside.html").touch()
    (site / "a b.png").touch()
    (site / "docs/runs.html").write_text('<section id="stages"><a href="../">home</a></section>')
    (site / "index.html").write_text(SOUND + html)
    (found,) = problems(site)
    assert found.startswith(f"index.html: {problem}")


def staged(folder, *cells):
    path = folder / "page.ipynb"
    nbformat.write(new_notebook(cells=list(cells)), path)
    stage_notebook(path)
    return nbformat.read(path, 4).cells


def test_a_page_keeps_its_opening_its_equation_numbers_and_its_source(tmp_path):
    opening = new_markdown_cell("# Title\n\n> Summary\n\n    indented\n\n$$x \\tag{7}$$")
    front, prose, code = staged(tmp_path, opening, new_code_cell("#| export\nx = 1"))
    assert "title: Title" in front.source and "description: Summary" in front.source
    assert prose.source.startswith("    indented") and "(7)" in prose.source
    assert code.source.endswith("x = 1")


def test_a_widget_gives_way_to_its_picture_and_must_have_one(tmp_path):
    def showing(data):
        return new_code_cell("widget", outputs=[new_output("display_data", data)])

    (cell,) = staged(tmp_path, showing(WIDGET | {"image/png": "AAAA"}))
    assert list(cell.outputs[0].data) == ["image/png"]
    cell, _ = staged(tmp_path, showing(WIDGET), new_markdown_cell("![It](widget.png)"))
    assert not cell.outputs
    with pytest.raises(SystemExit, match="no picture"):
        staged(tmp_path, showing(WIDGET))


def test_an_html_output_is_passed_through_as_it_is(tmp_path):
    table = new_output("display_data", {"text/html": "<td>&lt;b&gt;x</td>", "text/plain": "x"})
    (cell,) = staged(tmp_path, new_code_cell("table", outputs=[table]))
    assert list(cell.outputs[0].data) == ["text/markdown"]
    assert "{=html}\n<td>&lt;b&gt;x</td>\n" in cell.outputs[0].data["text/markdown"]


def test_the_sidebar_holds_new_pages_and_reads_in_order():
    def flat(entry):
        if isinstance(entry, str):
            return [entry]
        if "href" in entry:
            return [entry["href"]]
        return [page for part in entry["contents"] for page in flat(part)]

    method = [f"nbs/method/{name}.ipynb" for name in ("bottleneck", "uncertainty", "harvesting")]
    new = ["docs/new.md", "nbs/new.ipynb", "nbs/tutorials/new.ipynb", "nbs/a/b/new.ipynb", "NEW.md"]
    pages = sorted(["README.md", *method, *new])
    listed = flat({"contents": sidebar(pages)})
    assert sorted(listed) == pages
    assert [page for page in listed if page in method] == method
