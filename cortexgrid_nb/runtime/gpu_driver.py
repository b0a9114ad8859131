"""Chooses the GPU driver of a process inside Ray."""

from __future__ import annotations

import os

import pynvml

from cortexgrid_nb.gpu.cuda import CudaDriver
from cortexgrid_nb.gpu.driver import Driver
from cortexgrid_nb.gpu.simulated import DIRECTORY_VARIABLE, SimulatedDriver


def create_driver() -> Driver:
    directory = os.environ.get(DIRECTORY_VARIABLE)
    return SimulatedDriver(directory) if directory else CudaDriver(pynvml)
