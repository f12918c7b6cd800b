"""Prints docs/config-reference.md from the schema."""

import itertools
import json

from conf.schema import Config
from conf.setting import walk


def reference() -> str:
    """Returns the reference page as Markdown, with one table of keys for each config section."""
    lines = ["# Config reference", "", "Generated: `python scripts/config_reference.py > docs/config-reference.md`."]
    for section, settings in itertools.groupby(
        sorted(walk(Config()), key=lambda item: item[0].rpartition(".")[0]), lambda item: item[0].rpartition(".")[0]
    ):
        lines += ["", f"## `{section}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for _, holder, member in settings:
            rule = member.metadata["rule"]
            choices = f" Choices: {', '.join(f'`{choice}`' for choice in rule.choices)}." if rule.choices else ""
            choices += " Or an import path." * rule.or_import_path
            default = json.dumps(getattr(holder, member.name)).strip('"') or '""'
            lines.append(f"| `{member.name}` | `{default}` | {rule.doc}{choices} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
