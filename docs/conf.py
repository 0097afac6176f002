"""The site: ``sphinx-build -c docs . build/site``, from the project's root."""

import os
from importlib import metadata
from pathlib import Path

project, release = "pyro_crl", metadata.version("pyro-crl")
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*", "tutorials/*"]
exclude_patterns = ["docs/conf.py"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
maximum_signature_line_length, python_use_unqualified_type_names = 90, True
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

nb_custom_formats = {".py": ["jupytext.reads", {"fmt": "py:percent"}]}
nb_execution_mode, nb_execution_timeout, nb_execution_raise_on_error = "cache", 900, True
nb_output_stderr = "remove"  # warnings name paths of the machine that builds
suppress_warnings = ["myst-nb.lexer"]  # a tutorial that is not run has no kernel to name its language
if "PYRO_CRL_DATA" in os.environ:  # a tutorial runs in its own folder
    os.environ["PYRO_CRL_DATA"] = str(Path(os.environ["PWD"], os.environ["PYRO_CRL_DATA"]))
else:
    nb_execution_excludepatterns = ["*light_tunnel*", "*crispr*"]
