"""The registry of zero-shot methods. To add one, write a module in this package and list it in `METHOD_REGISTRY`."""

from zerobit.methods.base import Method
from zerobit.methods.eszsl import ESZSL
from zerobit.methods.gaussian import GAUSSIAN
from zerobit.methods.prototypes import VCB, VPB
from zerobit.methods.ranking import BRS, SRS
from zerobit.methods.vsar import VSAR

METHOD_REGISTRY: dict[str, Method] = {
    "gaussian": GAUSSIAN,
    "eszsl": ESZSL,
    "vsar": VSAR,
    "vpb": VPB,
    "vcb": VCB,
    "srs": SRS,
    "brs": BRS,
}

# The methods that validation compares, for each value of `train`'s `method` argument. "auto" lists those that are fast
# enough to tune fully, starting with the one that is most likely to be selected.
METHOD_CANDIDATES: dict[str, tuple[str, ...]] = {
    "auto": ("gaussian", "eszsl"),
    **{name: (name,) for name in METHOD_REGISTRY},
}
