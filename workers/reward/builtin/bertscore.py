"""BERTScore, a model-based reward. The only module that imports `bert_score`."""

from conf.errors import ResourceUnavailable
from workers.reward.builtin.extraction import final_answer


class BertScore:
    """Scores the BERTScore F1 of the final answer against the ground truth: about 0 if unrelated, 1 if identical."""

    def __init__(self, model: str = "distilbert-base-uncased") -> None:
        try:
            from bert_score import BERTScorer
        except ImportError:
            raise ResourceUnavailable("BERTScore needs its package. Run `pip install bert-score`.") from None
        self.scorer = BERTScorer(model_type=model, lang="en", rescale_with_baseline=True, use_fast_tokenizer=True)

    def __call__(self, completions: list[str], ground_truth: list[object]) -> list[float]:
        return self.f1(list(map(final_answer, completions)), [final_answer(str(answer)) for answer in ground_truth])

    def f1(self, candidates: list[str], references: list[str]) -> list[float]:
        """Returns the F1 of each pair. A pair with a blank text scores 0, since the package cannot encode it."""
        scores = [0.0] * len(candidates)
        non_blank = [
            index for index, pair in enumerate(zip(candidates, references, strict=True)) if all(map(str.strip, pair))
        ]
        if non_blank:
            _, _, f1 = self.scorer.score(
                [candidates[index] for index in non_blank], [references[index] for index in non_blank]
            )
            for index, score in zip(non_blank, f1.tolist(), strict=True):
                scores[index] = score
        return scores
