"""Peer baselines, and the measurements behind the figures in the docs."""

from headrace.tools.cli import spare_the_cores

spare_the_cores()  # As the commands do. These modules import torch before they parse arguments.
