"""Sphinx's settings for `make docs`. The sources start at the repository's root, for the README."""

project = "torch_knn"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinx_external_toc",
]
include_patterns = ["*.md", "docs/**"]
external_toc_path = "docs/contents.yml"

# Headings get the anchors that GitHub gives them, so that a link works in both places.
myst_heading_anchors = 4

default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False
