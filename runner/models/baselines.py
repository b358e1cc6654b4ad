"""scikit-learn's linear and boosted models, as modules that give what a network would."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from runner.data.targets import Targets

Predictor = Callable[[np.ndarray], np.ndarray]
_LEAST_PROBABILITY = 1e-7


class Baseline(nn.Module):
    """Joins its predictors' columns: logits, or numbers on the scale that they were fitted on."""

    def __init__(self, predictors: Sequence[Predictor]) -> None:
        super().__init__()
        self.predictors = predictors

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(len(x), -1).cpu().double().numpy()
        with threadpool_limits(torch.get_num_threads()):
            columns = np.column_stack([predict(rows) for predict in self.predictors])
        return torch.from_numpy(columns).float().to(x.device)


def fit_baseline(
    name: str,
    kind: str,
    inputs: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    classes: int,
    seed: int,
) -> Baseline:
    """Fit the `linear` or `boosted` baseline. `classes` matters only for class ids."""
    x, columns = inputs.double().numpy(), targets.reshape(len(targets), -1).numpy().T
    weight = None if weights is None else (weights / weights.double().mean()).double().numpy()
    seed %= 2**32

    def numbers(y: np.ndarray) -> Predictor:
        model = Ridge() if name == "linear" else HistGradientBoostingRegressor(random_state=seed)
        return model.fit(x, y, sample_weight=weight).predict

    def logits(y: np.ndarray, count: int) -> Predictor:
        present, counts = np.unique(y.astype(int), return_counts=True)
        if name == "linear":
            model = LogisticRegression(max_iter=300)
        else:  # Early stopping splits by class, which takes two rows of each.
            stops = "auto" if counts.min() > 1 else False
            model = HistGradientBoostingClassifier(early_stopping=stops, random_state=seed)
        if len(present) > 1:
            model.fit(x, y.astype(int), sample_weight=weight)

        def predict(rows: np.ndarray) -> np.ndarray:
            shares = np.zeros((len(rows), count))
            shares[:, present] = model.predict_proba(rows) if len(present) > 1 else 1
            return np.log(shares.clip(_LEAST_PROBABILITY))

        return predict

    def label(y: np.ndarray) -> Predictor:
        both = logits(y, 2)
        return lambda rows: np.diff(both(rows))

    with threadpool_limits(torch.get_num_threads()), warnings.catch_warnings(action="ignore"):
        if kind == Targets.CLASS:
            (ids,) = columns
            return Baseline([logits(ids, classes)])
        return Baseline([(numbers if kind == Targets.NUMBERS else label)(y) for y in columns])
