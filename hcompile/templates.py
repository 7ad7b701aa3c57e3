"""The Jinja templates that lie beside a module. Values in an HTML one are escaped."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2


def renderer(module_file: str, **filters: Callable[..., Any]) -> Callable[[str, dict[str, Any]], str]:
    """It takes the name of the file to make, and the values that NAME.jinja uses."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(module_file).parent),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= filters
    return lambda name, values: environment.get_template(f"{name}.jinja").render(values)
