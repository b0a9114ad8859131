"""A replica's share of its node: its GPUs, their memory limits, and its CPU threads."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor

from cortexgrid_nb.gpu.driver import GPUError
from cortexgrid_nb.gpu.limits import NO_PREALLOCATION, TorchMemoryLimit, get_allocator_mib, limit_jax, limit_tensorflow
from cortexgrid_nb.gpu.suspension import GPUProcess, InsufficientMemory
from cortexgrid_nb.placement.snapshot import WHOLE
from cortexgrid_nb.records import format_gib
from cortexgrid_nb.runtime.gpu_driver import create_driver
from cortexgrid_nb.runtime.node.process_tree import OwnDescendants

GPU_OPERATION_TIMEOUT_S, GPU_OPERATION_TIMEOUT_S_PER_GIB = 30, 5
MAX_DEFAULT_THREADS = 8
"""Beyond this, inference gains little, and replicas that share a machine slow each other down."""
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")


def choose_thread_count(cpus: int, user_setting: str | None) -> int:
    """`cpus` is in ten-thousandths, and 0 if the model states none. `user_setting` is OMP_NUM_THREADS."""
    if cpus:
        return max(round(cpus / WHOLE), 1)
    if user_setting and user_setting.isdecimal() and int(user_setting):
        return int(user_setting)
    return min(os.process_cpu_count() or 1, MAX_DEFAULT_THREADS)


def limit_threads(count: int) -> None:
    """The variables cover the libraries that load later, and the calls those that the fork server has loaded."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)
    if "numpy" in sys.modules:
        with contextlib.suppress(ImportError):  # a cluster's node, where nothing is preloaded, may not have it
            import threadpoolctl

            threadpoolctl.threadpool_limits(count)


def is_out_of_memory(error: BaseException) -> bool:
    return any(text in str(error).lower() for text in ("out of memory", "resource_exhausted", "alloc_failed"))


class ReplicaGPUs:
    """Driver calls run one at a time on a thread of their own, because any of them can block for ever."""

    def __init__(
        self, uuids: tuple[str, ...], reserved_mib: int, limits_mib: tuple[int, ...], descendants: OwnDescendants
    ) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
        for name, value in NO_PREALLOCATION.items():
            os.environ.setdefault(name, value)
        self.total_mib = self.vram_mib = 0
        """The most that the process tree holds on any of its GPUs; while it is suspended, what it held."""
        self.peak_mib: int | None = None
        self.limits_mib, self._descendants = limits_mib, descendants
        self._uuids, self._reserved_mib = uuids, reserved_mib
        self._driver = create_driver()
        self._process, self._limit = GPUProcess(self._driver, uuids, descendants.list_pids), TorchMemoryLimit()
        self._executor = ThreadPoolExecutor(1, "gpu")
        self._refresh: Future[None] | None = None
        self._is_suspended = False

    @property
    def has_context(self) -> bool:
        return self._process.has_context

    def set_initial_limits(self, imports: Collection[str]) -> None:
        """Unlike torch's, the limits of JAX and TensorFlow cannot change later."""
        gpus = (
            [gpu for gpu in self._driver.list_gpus() if gpu.uuid in self._uuids and gpu.total_mib]
            if self._uuids
            else []
        )
        if gpus and self.limits_mib:
            limit_jax(get_allocator_mib(min(self.limits_mib)) / gpus[0].total_mib)
            if any(name.partition(".")[0] == "tensorflow" for name in imports):
                limit_tensorflow(self.limits_mib)

    async def find_context_error(self) -> str:
        if not self._uuids or self._is_suspended or not self._driver.has_context(os.getpid()):
            return ""
        return await asyncio.wrap_future(self._executor.submit(self._driver.find_context_error))

    def refresh_soon(self) -> None:
        """Apply the limits and measure the memory, without waiting for either."""
        if self._uuids and not self._is_suspended and (self._refresh is None or self._refresh.done()):
            self._refresh = self._executor.submit(self._apply_and_measure)

    async def refresh(self) -> None:
        def list_and_measure() -> None:
            self._descendants.list_pids(max_age_s=0)
            self._apply_and_measure()

        await self._run_operation(list_and_measure)

    async def suspend(self) -> None:
        """Raises GPUError."""

        def measure_and_suspend() -> None:
            self._descendants.list_pids(max_age_s=0)
            self._apply_and_measure()
            self._is_suspended = True
            self._process.suspend()

        await self._run_operation(measure_and_suspend)

    async def resume(self) -> None:
        """Raises InsufficientMemory or GPUError."""
        await self._run_operation(self._process.resume)
        self._is_suspended = False

    def describe_limit(self, error: BaseException) -> str:
        """Return a note for an out-of-memory error, and "" for any other."""
        if not (self.limits_mib and is_out_of_memory(error)):
            return ""
        return (
            f"This model reserved {format_gib(self._reserved_mib)} of GPU memory, and may use "
            f"{format_gib(min(self.limits_mib))} beside what others hold; raise --vram-gb."
        )

    def _apply_and_measure(self) -> None:
        if not self._is_suspended:
            held_mib = self._process.measure_memory()
            pairs = zip(self.limits_mib, self._process.descendant_mib, strict=False)
            self._limit.set_limit([max(limit_mib - child_mib, 1) for limit_mib, child_mib in pairs])
            self.vram_mib, self.total_mib = max(held_mib), sum(held_mib)
            self.peak_mib = max(self.total_mib, self.peak_mib or 0) or None

    async def _run_operation(self, operation: Callable[[], None]) -> None:
        if not self._uuids:
            return
        timeout_s = GPU_OPERATION_TIMEOUT_S + GPU_OPERATION_TIMEOUT_S_PER_GIB * (self.peak_mib or 0) / 1024
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._executor.submit(operation)), timeout_s)
        except InsufficientMemory:
            raise
        except Exception as error:
            cause = f"the GPU driver did not respond in {timeout_s:.0f} s" if isinstance(error, TimeoutError) else error
            raise GPUError(str(cause)) from error
