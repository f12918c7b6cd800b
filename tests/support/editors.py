"""Saves a text file again as editors do, with the same content."""

import json

FORMS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


def save_again(file, form):
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".json":  # With other indentation, key order and escapes.
        text = json.dumps(dict(reversed(json.loads(text).items())), indent="\t")
    file.write_bytes(FORMS[form](text.removesuffix("\n") if file.suffix == ".jsonl" else text))


def save_all_again(folder, form):
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jinja", ".txt") or file.name == "metrics.jsonl":
            save_again(file, form)
