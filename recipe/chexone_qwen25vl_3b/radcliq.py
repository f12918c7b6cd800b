"""Computes RadCliQ (Yu et al., 2023), a radiology report's quality, from RadGraph, BERTScore and CheXbert."""

import math
from typing import Any

from conf.errors import ResourceUnavailable
from workers.reward.builtin.bertscore import BertScore


def radcliq_reward(graph_f1: float, bertscore: float, chexbert_similarity: float) -> float:
    """Combines the three metrics into a reward in (0, 2), where higher is better.

    RadCliQ itself estimates the number of errors, so it is passed through a decreasing sigmoid.
    """
    errors = (
        -0.37708 * (graph_f1 - 0.53792) / 0.30283
        - 0.37030 * (bertscore - 0.61757) / 0.22431
        - 0.25262 * (chexbert_similarity - 0.76479) / 0.25394
    )
    return 2 / (1 + math.exp(errors))


def graph_f1(candidate: dict[str, Any], reference: dict[str, Any]) -> float:
    """Returns the mean of entity F1 and relation F1 between two RadGraph annotations."""

    def f1(found: set[Any], expected: set[Any]) -> float:
        return 2 * len(found & expected) / (len(found) + len(expected)) if found & expected else 0.0

    return sum(map(f1, _entities_and_relations(candidate), _entities_and_relations(reference))) / 2


def _entities_and_relations(annotation: dict[str, Any]) -> tuple[set[Any], set[Any]]:
    entities = {key: (entity["tokens"], entity["label"]) for key, entity in annotation["entities"].items()}
    relations = {
        (entities[key], kind, entities[target])
        for key, entity in annotation["entities"].items()
        for kind, target in entity["relations"]
    }
    return set(entities.values()), relations


class RadCliQ:
    """Holds the three models that RadCliQ needs, and scores reports with them."""

    def __init__(self) -> None:
        try:
            from f1chexbert import F1CheXbert
            from radgraph import RadGraph

            self.radgraph, self.chexbert = RadGraph(model_type="radgraph"), F1CheXbert()
        except Exception as error:  # Both packages raise plain Exception for a failed download.
            raise ResourceUnavailable(
                f"Cannot load RadCliQ's models ({type(error).__name__}: {error}). Install LookOnce's extra [radcliq] "
                "and allow its downloads, or ask for the stand-in with reward.kwargs.Report.metric=bertscore."
            ) from None
        self.bertscore = BertScore()

    def rewards(self, candidates: list[str], references: list[str]) -> list[float]:
        """Returns the `radcliq_reward` of each candidate report against its reference."""
        if not candidates:
            return []
        reports = list(dict.fromkeys(candidates + references))  # A group shares one reference.
        annotations = self.radgraph(reports)
        graphs = {report: annotations[str(index)] for index, report in enumerate(reports)}
        vectors = {report: self._embed(report) for report in reports}
        return [
            radcliq_reward(graph_f1(graphs[given], graphs[expected]), f1, float(vectors[given] @ vectors[expected]))
            for given, expected, f1 in zip(
                candidates, references, self.bertscore.f1(candidates, references), strict=True
            )
        ]

    def _embed(self, report: str) -> Any:
        """Returns CheXbert's hidden state of the first token, [hidden], normalised to unit length.

        It calls the BERT model directly, because the package's methods give only labels.
        """
        tokens = self.chexbert.tokenizer(report, truncation=True, max_length=512, return_tensors="pt")
        state = self.chexbert.model.bert(tokens["input_ids"].to(self.chexbert.device))[0][0, 0]
        return state / state.norm()
