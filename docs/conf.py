"""Sphinx configuration. The build and the pages that it writes need no network."""

from importlib.metadata import version as get_version

project = "chariot"
release = get_version("chariot")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
exclude_patterns = ["_build"]
myst_heading_anchors = 4

autodoc_typehints = "none"  # the docstrings give the types
autodoc_member_order = "bysource"
numpydoc_show_class_members = False

html_show_copyright = False
html_show_sourcelink = False
html_theme_options = {"page_width": "1200px", "body_max_width": "none"}
