"""The class-agreement term in the score of a search by item. docs/methods.md has the formula."""

import numpy as np

# Both were chosen on the datasets of docs/accuracy.md.
CLASS_SHARE = 0.3  # of the score; the rest is the cosine
NOVELTY_RANGE = (0.4, 0.85)  # over which the weight of a query's class probabilities falls from 1 to 0


def downweight_by_novelty(probabilities: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """Scale down the `(queries, classes)` `probabilities` of the queries whose `(queries,)` `novelty` is high."""
    return probabilities * np.square(np.interp(novelty, NOVELTY_RANGE, (1, 0))).astype(np.float32)[:, None]
