"""The Sphinx configuration. The source directory is the repository's root, so links also work outside the site."""

import lightning_mcdu

project = "lightning_mcdu"
release = lightning_mcdu.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*", "benchmarks/*.md"]
exclude_patterns = [".*", "build", "lightning_logs"]  # prevents a search of these directories

# An unresolved cross-reference is a warning, unless its target is in torch or is the type of a pool's views.
nitpicky = True
nitpick_ignore_regex = [("py:class", r"(torch|torchmetrics)\..*|lightning_mcdu\.data\.views\.PoolView")]
default_role = "code"

myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False  # omits Lightning's hooks
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
