"""The trained model and its components. Inference needs only numpy."""

from zerobit.model.model import Model

__all__ = ["Model"]
