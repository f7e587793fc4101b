"""Which algorithms the shipped backbones may use in the place of a direct convolution.

Like the number of threads, this is a matter of the process: the layers are the same either way.
"""

from dataclasses import dataclass


@dataclass
class Algorithms:
    fast: bool = True
    # Runs of the first revision had Winograd's alone.
    fourier: bool = True


allowed = Algorithms()
