"""A reference implementation of the log-odds that class search ranks by."""

import numpy as np


def compute_log_odds(logits, class_index):
    """`(rows,)` log-odds that each row belongs to the class at `class_index`, from `(rows, classes)` logits."""
    other_logits = np.delete(logits, class_index, axis=1)
    return logits[:, class_index] - np.logaddexp.reduce(other_logits, axis=1)
