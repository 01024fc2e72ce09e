"""The site: `make site` builds it into build/site."""

project = "bayes_pips"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
html_theme, html_title = "furo", project
default_role = "code"
myst_heading_anchors = 3
# `make notebooks` stores their outputs, so that they can be read in the repository too.
nb_execution_mode = "off"
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_admonition_for_notes = False
