"""Translates EasyR1's `data.format_prompt`, a Jinja file around `{{ content }}`, into `data.prompt_template`."""

import re

from jinja2 import Environment, TemplateError, nodes

from trainer.migrate.migration import Migration

_FLAG, _SLOT = "data.format_prompt", "{prompt}"


def format_prompt(job: Migration) -> None:
    if not (value := job.text(_FLAG)):
        return
    if not re.search(r"\.\w+$", value) or (re.search(r"\s", value) and not re.search(r"\.(jinja2?|j2|txt)$", value)):
        job.overrides["data.prompt_template"] = f"{_SLOT} {value.strip()}"  # Early versions append the text itself.
        return
    if (text := job.file_text(_FLAG)) is None:
        return
    if template := _as_prompt_template(text.strip()):
        job.overrides["data.prompt_template"] = template
    else:
        job.refuse(
            _FLAG, "can be carried over only as text around one `{{ content }}`. Write the prompts into the rows"
        )


def _as_prompt_template(source: str) -> str | None:
    """Returns a template with its question as the slot, or None if it does more than wrap that. Nothing is rendered."""
    try:
        body = Environment().parse(source).body
    except TemplateError:
        return None
    parts = []
    for node in (inner for own in body for inner in (own.nodes if isinstance(own, nodes.Output) else [own])):
        match node:
            case nodes.TemplateData(data=str(text)) | nodes.Const(value=str(text)):
                parts.append(text)
            case nodes.Name(name="content") | nodes.Filter(name="trim", node=nodes.Name(name="content"), args=[]):
                parts.append(_SLOT)
            case _:
                return None
    template = "".join(parts)
    return template if template.count(_SLOT) == parts.count(_SLOT) == 1 else None
