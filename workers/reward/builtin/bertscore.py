"""BERTScore, a model-based reward. The only module that imports `bert_score`."""

from conf.errors import ResourceUnavailable
from workers.reward.builtin.extraction import final_answer


class BertScore:
    """The F1 of the final answer against the row's: about 0 for unrelated text, 1 for the same."""

    def __init__(self, model: str = "distilbert-base-uncased") -> None:
        try:
            from bert_score import BERTScorer
        except ImportError:
            raise ResourceUnavailable("BERTScore needs its package. Run `pip install bert-score`.") from None
        self.scorer = BERTScorer(model_type=model, lang="en", rescale_with_baseline=True, use_fast_tokenizer=True)

    def __call__(self, completions: list[str], ground_truth: list[object]) -> list[float]:
        return self.f1(list(map(final_answer, completions)), [final_answer(str(answer)) for answer in ground_truth])

    def f1(self, candidates: list[str], references: list[str]) -> list[float]:
        """Blank text scores 0; the package cannot encode it."""
        scores = [0.0] * len(candidates)
        filled = [
            place for place, pair in enumerate(zip(candidates, references, strict=True)) if all(map(str.strip, pair))
        ]
        if filled:
            _, _, f1 = self.scorer.score(
                [candidates[place] for place in filled], [references[place] for place in filled]
            )
            for place, score in zip(filled, f1.tolist(), strict=True):
                scores[place] = score
        return scores
