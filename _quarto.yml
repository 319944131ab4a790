# The site's look. scripts/build_site.py adds the pages and the sidebar.
project:
  type: website
  output-dir: _docs

execute:
  enabled: false

website:
  title: vibus
  page-navigation: true
  search: true
  page-footer: A green bar marks code that is exported to the package.
  sidebar:
    style: docked
    collapse-level: 1
    contents: auto

format:
  html:
    # GitHub's anchors and lists, so that one source reads the same in both places.
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations-raw_tex
    # Typeset while building: the pages need no network, and a bad formula can be found.
    html-math-method: mathml
    toc: true
    highlight-style: github
    linkcolor: "#332288"
    grid:
      sidebar-width: 290px
      body-width: 900px
      margin-width: 220px
    include-in-header:
      text: |
        <style>
          math { font-family: "Latin Modern Math", "STIX Two Math", "Cambria Math", "DejaVu Math TeX Gyre", math; }
          math[display="block"] { margin: 1em 0; padding: 0.2em 0; overflow: auto hidden; }
          /* Browsers leave no space around log, exp and their like. */
          math mrow:has(> mi[mathvariant="normal"]:first-child + mo:last-child) { margin: 0 0.17em; }
          mover:has(> .overline) > :first-child { border-top: 1px solid; padding-top: 0.12em; }
          main table.table { display: block; width: fit-content; max-width: 100%; overflow-x: auto; }
          main table.table { margin-bottom: 1.2em; font-size: 0.92em; }
          main table.table col { width: auto !important; }
          .cell-output pre, pre.csv { padding-left: 0.6em; }
          .cell-output-display { margin-bottom: 0.8em; }
          .cell > details.code-fold { margin-bottom: 0.3em; }
          .exported div.sourceCode { border-left: 3px solid #44AA99; }
        </style>
