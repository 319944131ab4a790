"""Build the site into _docs/, from the README, docs/ and the notebooks' stored outputs.

The pages are staged in _proc/ with the repository's own layout, so a relative link that works on
GitHub works in the site too. No notebook is executed.
"""

import ast
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml
from fastcore.nbio import mk_cell, read_nb, write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.processors import hide_, hide_line, strip_ansi
from reference_page import reference_page

ROOT = Path(__file__).resolve().parent.parent
STAGE, SITE = ROOT / "_proc", ROOT / "_docs"
INDEX, REFERENCE = "nbs/index.ipynb", "reference.md"
LIVE_OUTPUTS = ("application/vnd.jupyter.widget-view+json", "application/vnd.plotly.v1+json")


def for_quarto(markdown: str) -> str:
    """Keep equation numbers, which MathML drops, and keep alt text from becoming a caption."""
    markdown = re.sub(r"\\tag\{([^}]*)\}", r"\\qquad\\qquad \\text{(\1)}", markdown)
    return re.sub(r'!\[([^]"]*)\](\([^)]*\))', r'![]\2{fig-alt="\1"}', markdown)


def split_off_title(cells: list[Any]) -> None:
    """nbdev takes the title and the summary from the first cell, and drops the rest of it."""
    heading = re.match(r"# .*(\n+> .*)?", cells[0].source)
    if heading and (rest := cells[0].source[heading.end() :].strip("\n")):
        cells[:1] = [mk_cell(heading[0], "markdown"), mk_cell(rest, "markdown")]


def keep_still_outputs(cells: list[Any]) -> bool:
    """Drop what needs a kernel or a network. Returns whether the page is left with no picture."""
    had_live, has_picture = False, any("![" in cell.source for cell in cells)
    for cell in cells:
        for output in list(cell.get("outputs", [])):
            data = output.get("data", {})
            pictures = {kind: value for kind, value in data.items() if kind.startswith("image/")}
            has_picture |= bool(pictures)
            if any(kind in data for kind in LIVE_OUTPUTS):
                had_live, output["data"] = True, pictures
                if not pictures:
                    cell.outputs.remove(output)
    return had_live and not has_picture


def inline_html(cell: Any) -> None:
    """Quarto loads jQuery from the network for an HTML output, but not for HTML inside Markdown."""
    for output in cell.get("outputs", []):
        if html := output.get("data", {}).get("text/html"):
            output["data"] = {"text/markdown": f"`````{{=html}}\n{''.join(html)}\n`````"}


def show_source(cell: Any) -> None:
    """nbdev hides exported cells. Here they are the text, so only the imports are folded away."""
    if cell.cell_type == "markdown":
        cell.source = for_quarto(cell.source)
    elif "default_exp" in cell.directives_:
        cell.source = None
    elif cell.cell_type == "code":
        exported, statements = "export" in cell.directives_, cell.parsed_()
        if statements and all(isinstance(s, ast.Import | ast.ImportFrom) for s in statements):
            summary = "The module's imports" if exported else "Imports"
            cell.source = f"#| code-fold: true\n#| code-summary: {summary}\n{cell.source}"
        if exported:
            cell.source = f"#| classes: exported\n{cell.source}"


def stage_notebook(path: Path) -> None:
    notebook = read_nb(path)
    notebook.metadata.pop("widgets", None)
    if keep_still_outputs(notebook.cells):
        sys.exit(f"{path.name}: shows a widget, but no picture of it")
    split_off_title(notebook.cells)
    steps = [FrontmatterProc, strip_ansi, hide_line, hide_, inline_html, show_source]
    NBProcessor(nb=notebook, procs=steps, rm_directives="quarto", process=True)
    write_nb(notebook, path)


def stage_markdown(path: Path) -> None:
    heading, _, body = path.read_text(encoding="utf-8").partition("\n")
    front = {"title": heading.removeprefix("# ")}
    if path == STAGE / "README.md":
        front["output-file"] = "index.html"
    path.write_text(f"---\n{yaml.dump(front)}---\n{for_quarto(body)}", encoding="utf-8")


def linked_pages(markdown: str, folder: str = "") -> list[str]:
    return [folder + link for link in re.findall(r"\]\(([\w/-]+\.(?:md|ipynb))\)", markdown)]


def sidebar(pages: list[str]) -> list[Any]:
    """Each page once. The index's numbered lists and the README's links give the order."""
    readme = linked_pages((ROOT / "README.md").read_text(encoding="utf-8"))
    index = "\n".join(cell.source for cell in read_nb(ROOT / INDEX).cells)
    rank = {page: place for place, page in enumerate(readme + linked_pages(index, "nbs/"))}
    left = sorted(pages, key=lambda page: (rank.get(page, math.inf), page))

    def take(wanted: list[str]) -> list[str]:
        taken = [page for page in dict.fromkeys(wanted) if page in left]
        left[:] = [page for page in left if page not in taken]
        return taken

    def inside(folder: str) -> list[str]:
        return take([page for page in left if page.rpartition("/")[0] == folder])

    first = [{"text": "Home", "href": take(["README.md"])[0]}, *take([INDEX])]
    sections = {"Tutorials": inside("nbs/tutorials"), "Manual": inside("docs")}
    for part in index.split("\n## ")[1:]:
        title, _, text = part.partition("\n")
        if re.search(r"^1\. ", text, re.MULTILINE):
            sections[title] = sections.get(title, []) + take(linked_pages(text, "nbs/"))
    sections["API"] = take([REFERENCE]) + inside("nbs")
    last = inside("")
    sections["All other modules"] = [
        {"section": f"{folder.removeprefix('nbs/')}/", "contents": inside(folder)}
        for folder in sorted({page.rpartition("/")[0] for page in left})
    ]
    return [*first, *({"section": k, "contents": v} for k, v in sections.items() if v), *last]


def stage() -> None:
    shutil.rmtree(STAGE, ignore_errors=True)
    for folder in ("benchmarks", "docs", "nbs", "scripts", "tests"):
        shutil.copytree(ROOT / folder, STAGE / folder, ignore=shutil.ignore_patterns(".*", "_*"))
    for file in [*ROOT.glob("*.md"), ROOT / "LICENSE"]:
        shutil.copy(file, STAGE)
    (STAGE / REFERENCE).write_text(reference_page(), encoding="utf-8")

    pages = [path for path in STAGE.rglob("*") if path.suffix in (".md", ".ipynb")]
    for path in pages:
        (stage_markdown if path.suffix == ".md" else stage_notebook)(path)
    names = sorted(path.relative_to(STAGE).as_posix() for path in pages)
    settings = yaml.safe_load((ROOT / "_quarto.yml").read_text(encoding="utf-8"))
    settings["project"]["render"] = names
    settings["website"]["sidebar"]["contents"] = sidebar(names)
    (STAGE / "_quarto.yml").write_text(yaml.dump(settings), encoding="utf-8")


def mend_accents(page: Path) -> None:
    """Browsers centre only spacing accents, and do not stretch an overline. The CSS draws that."""
    html = page.read_text(encoding="utf-8")
    for accent, mended in {"\u0302": ">ˆ", "\u0303": ">˜", "¯": ' class="overline">'}.items():
        html = html.replace(f'<mo accent="true">{accent}', f'<mo accent="true"{mended}')
    page.write_text(html, encoding="utf-8")


if __name__ == "__main__":
    stage()
    subprocess.run(["quarto", "render", "--log-level", "warning"], cwd=STAGE, check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.move(STAGE / SITE.name, SITE)
    for page in SITE.rglob("*.html"):
        mend_accents(page)
