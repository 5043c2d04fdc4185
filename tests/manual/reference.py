"""Writes docs/api.md from the signatures and docstrings. `make docs` runs it."""

import inspect
import re
import textwrap

from tests.manual.pages import ROOT
from tests.manual.surface import DESCRIBED_ELSEWHERE, RETURNED, members, names, namespaces, parameters

PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """\
# API reference

`make docs` writes this page from the docstrings. What it lists is public, and [stays](limits.md#compatibility).
`nj` is `import nnjit as nj`, and each namespace also imports as a module: `from nnjit.optim import Adam`.
"""


def described(thing):
    """Its own docstring as Markdown: each entry under "Args:" becomes a bullet, and an example a block of code."""
    if thing in DESCRIBED_ELSEWHERE:
        return "See [kernels.md](kernels.md)."
    blocks = []
    for paragraph in inspect.cleandoc(thing.__doc__ or "").split("\n\n"):
        heading, _, entries = paragraph.partition("\n")
        if heading in ("Args:", "Attributes:"):
            prefix = "." if heading == "Attributes:" else ""
            blocks.append(
                re.sub(r"(?m)^(\S[^:]*):", rf"- `{prefix}\1`:", textwrap.dedent(entries)).replace("\n    ", "\n  ")
            )
        else:
            blocks.append(paragraph if paragraph.startswith("    ") else escaped(paragraph))
    return "\n\n".join(blocks)


def escaped(text):
    """A formula's stars and brackets, outside code."""
    return re.sub(r"(`[^`]*`)|([*<])", lambda found: found[1] or "\\" + found[2], text)


def call(name, thing):
    written = parameters(thing)
    return f"`{name}`" if written is None else f"`{name}({', '.join(written)})`"


def entry(name, thing):
    text = described(thing)
    inner = [entry(f".{own}", member) for own, member in members(thing).items()]
    body = "\n".join([text, *inner])
    return (f"- **{call(name, thing)}** " + textwrap.indent(body, "  ").lstrip()).rstrip()


def section(title, introduction, things):
    """NumPy's own element-wise functions need only be named."""
    plain = [name for name, thing in things.items() if (thing.__doc__ or "").startswith("Element by element, as")]
    entries = [entry(name, thing) for name, thing in things.items() if name not in plain]
    if plain:
        listed = ", ".join(f"`{name}`" for name in plain)
        entries.append(
            textwrap.fill(f"- Element by element, as in NumPy or `math`: {listed}.", 120, subsequent_indent="  ")
        )
    return "\n\n".join(filter(None, [f"## {title}", introduction, "\n".join(entries)]))


def top_level_topic(thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return "Errors"
    return {"training": "Models", "nn": "Layers" if thing.__name__[0].isupper() else "Your own maths"}.get(
        thing.__module__.split(".")[1], "Array programs"
    )


def reference():
    (_, top), *inner = namespaces().items()
    topics = {topic: {} for topic in ("Models", "Layers", "Your own maths", "Array programs", "Errors")}
    for name, thing in sorted(
        names(top).items(), key=lambda item: (item[0] not in ("Model", "Module", "Sequential"), item[0].lower())
    ):
        topics[top_level_topic(thing)][f"nj.{name}"] = thing
    sections = [section(topic, "", things) for topic, things in topics.items()]
    sections.append(section("What calls return", "Nothing else makes these.", {cls.__name__: cls for cls in RETURNED}))
    sections += [section(f"`{space}`", described(module), names(module)) for space, module in inner]
    return "\n\n".join([INTRODUCTION.rstrip(), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
