"""Only the families read a Transformers config, or name a model's classes and modules."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
FAMILIES = ROOT / "workers/models/families"
_CONFIG_FIELD = re.compile(
    r"(text|vision|hf)_config|model_type|(image|video|vision_start|vision_end)_token_id|_\w+_implementation"
    r"|num_(hidden_layers|key_value_heads|experts_per_tok)|tie_word_embeddings|max_position_embeddings"
)
_OUR_KEY = ".override_config.max_position_embeddings"  # A key of the job's config, under verl's name.
_CLASS = re.compile(r"Auto(Config|Model|Processor|Tokenizer|ImageProcessor|VideoProcessor)\w*|GenerationConfig")
_MODULE = re.compile(r"\b(language_model|text_model|vision_model|lm_head|model\.visual|transformers\.models)\b")
_MODEL_TYPE = re.compile(r"idefics3|qwen[\d_]*(_vl(_moe)?)?")
_CONFIG_OF_A_MODEL = re.compile(r"\b(family|pretrained|checkpoint|tower|(policy|root|meta_model)\.model)\.config$")


def findings(source):
    """Returns the names in the source that belong to one model's config, classes or modules."""
    tree, found = ast.parse(source), set()
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            dotted = ast.unparse(node)
            found.update(match[0] for match in [_CONFIG_OF_A_MODEL.search(dotted), _MODULE.search(dotted)] if match)
            name = "" if dotted.endswith(_OUR_KEY) else node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            name = node.value
        elif isinstance(node, ast.ImportFrom):
            name = node.module or ""
        elif isinstance(node, ast.alias):
            name = node.name
        else:
            continue
        if any(pattern.fullmatch(name) for pattern in (_CONFIG_FIELD, _CLASS, _MODEL_TYPE)):
            found.add(name)
        found.update(_MODULE.findall(name))
    return found


def test_no_code_outside_the_families_knows_a_models_config():
    files = [file for package in ("conf", "trainer", "workers") for file in (ROOT / package).rglob("*.py")]
    files.remove(ROOT / "conf/architectures.py")  # It holds excerpts of published config.json files, and reads none.
    found = {str(file.relative_to(ROOT)): findings(file.read_text()) for file in files if FAMILIES not in file.parents}
    assert len(found) > 100
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "width = model.config.text_config.hidden_size",
        "width = builder.pretrained.config.hidden_size",
        "settings = self.family.config",
        "layers = config['text_config']",
        "window = getattr(config, 'vision_config', None)",
        "is_smol = family.name == 'idefics3'",
        "context = config.max_position_embeddings",
        "token = config.image_token_id",
        "transformers.AutoProcessor.from_pretrained(folder)",
        "from transformers import AutoConfig",
        "from transformers.models.llama import modeling_llama",
        "layers = model.model.language_model.layers",
        "name = f'model.visual.{rest}'",
    ],
)
def test_the_scan_finds_a_planted_read(source):
    assert findings(source)
