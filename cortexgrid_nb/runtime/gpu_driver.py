"""Chooses the GPU driver of a process inside Ray."""

from __future__ import annotations

import os

from cortexgrid_nb.gpu.cuda import CudaDriver
from cortexgrid_nb.gpu.driver import Driver
from cortexgrid_nb.gpu.simulated import DIRECTORY_VARIABLE, SimulatedDriver
from cortexgrid_nb.runtime.ray_adapter import internals


def create_driver() -> Driver:
    directory = os.environ.get(DIRECTORY_VARIABLE)
    return SimulatedDriver(directory) if directory else CudaDriver(internals.import_nvml())
