"""Self-contained HTML pages. Their templates escape every value."""

import base64
import io
from pathlib import Path, PurePath
from typing import Any

import jinja2
from PIL import Image

from trainer.runtime.files import replacing

ENLARGED = 384  # the side of a picture that a reader will want to enlarge, in pixels
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_PLAIN_TEMPLATES = _TEMPLATES.overlay(autoescape=False)


def embedded(image: Image.Image, side: int = 160) -> str:
    """A thumbnail of the image as a `data:` URL."""
    small, file = image.convert("RGB"), io.BytesIO()
    small.thumbnail((side, side))
    kind = "png" if max(small.size) <= 64 else "jpeg"  # Enlarged, JPEG's blocks would show.
    small.save(file, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def below(path: str, root: str) -> str:
    """A file's path below the data's root, or else its folder and name. Users hand pages on to others."""
    whole = PurePath(path)
    if PurePath(root).name and whole.is_relative_to(root):
        return str(whole.relative_to(root))
    return str(PurePath(whole.parent.name, whole.name)) if whole.anchor else path


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def render_text(template: str, **values: Any) -> str:
    """For Markdown, whose template must see to users' text itself."""
    return _PLAIN_TEMPLATES.get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(render(template, **values), "utf-8", errors="replace")
