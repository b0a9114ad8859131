"""The operations of a replica's lifecycle on a real model and real GPUs."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.gpu.driver import GPUError
from cortexgrid_nb.gpu.suspension import InsufficientMemory
from cortexgrid_nb.replica_context import set_replica_context
from cortexgrid_nb.runtime.environment import replace_user_variables, set_mlflow_defaults
from cortexgrid_nb.runtime.messages import ErrorKind, ReplicaError, ReplicaSpec, ReplicaTargetState, Settings
from cortexgrid_nb.runtime.node.process_tree import OwnDescendants
from cortexgrid_nb.runtime.replica import output, resources
from cortexgrid_nb.runtime.replica.http.server import ReplicaServer
from cortexgrid_nb.runtime.replica.lifecycle import OperationFailed
from cortexgrid_nb.runtime.replica.model import threads
from cortexgrid_nb.runtime.replica.model.context import ModelContext
from cortexgrid_nb.runtime.replica.model.runner import ModelRunner, NeedsNewInstance, NeedsNewProcess
from cortexgrid_nb.store.documents import Release

CALL_POLL_INTERVAL_S = 0.005
STOP_TIMEOUT_S = 30


@contextlib.contextmanager
def _translate_errors(release_id: str | None = None, activity: str = "") -> Iterator[None]:
    try:
        yield
    except (NeedsNewProcess, NeedsNewInstance) as error:
        raise OperationFailed(ReplicaError(ErrorKind.NEEDS_RESTART, str(error), release_id)) from None
    except InsufficientMemory as error:
        raise OperationFailed(ReplicaError(ErrorKind.OUT_OF_MEMORY, str(error))) from None
    except GPUError as error:
        raise OperationFailed(ReplicaError(ErrorKind.GPU, f"{activity} it failed: {error}", release_id)) from None
    except Exception as error:
        kind = ErrorKind.OUT_OF_MEMORY if release_id and resources.is_out_of_memory(error) else ErrorKind.MODEL
        print(message := output.format_error(error), file=sys.stderr)
        kind = ErrorKind.UNAVAILABLE if isinstance(error, ServiceError) else kind
        raise OperationFailed(ReplicaError(kind, message, release_id)) from None


class ModelOperations:
    """Implements `Operations`."""

    def __init__(
        self,
        spec: ReplicaSpec,
        settings: Settings,
        server: ReplicaServer,
        descendants: OwnDescendants,
        report_step: Callable[[str], None],
        report_fault: Callable[[ReplicaError], None],
    ) -> None:
        self.gpus: resources.ReplicaGPUs | None = None
        self.report_progress: Callable[[float, float | None], None] = lambda completed, total: None
        self._spec, self._settings, self._server = spec, settings, server
        self._report_step, self._report_fault = report_step, report_fault
        self._descendants, self._is_suspended = descendants, False

    async def load_release(self, release: Release, target: ReplicaTargetState) -> None:
        assignment, variables = self._spec.assignment, target.environment
        with _translate_errors(release.id, "starting"):
            if variables is not None:
                replace_user_variables(variables)
            set_mlflow_defaults(release.mlflow_uri)
            limits_mib = target.memory_limits_mib
            self.gpus = gpus = resources.ReplicaGPUs(
                target.gpu_uuids, assignment.vram_mib, limits_mib, self._descendants
            )
            output.describe_cause = gpus.describe_limit
            thread_count = resources.choose_thread_count(assignment.cpus, (variables or {}).get("OMP_NUM_THREADS"))
            context = ModelContext(self._spec, release, self._settings, self._report_step, self._report_fault)
            context.report_progress = self.report_progress
            set_replica_context(context)
            runner = ModelRunner(context)
            await gpus.refresh()
            await runner.start(lambda: resources.limit_threads(thread_count), gpus.set_initial_limits)
            await gpus.refresh()
            await asyncio.to_thread(self._descendants.list_pids, 0)
        self._server.runner = runner

    async def switch_release(self, release: Release) -> None:
        with _translate_errors(release.id):
            await self._runner.switch(release)

    async def check_context(self) -> None:
        """After a device-side assert, for example, every CUDA call of the process fails."""
        if self.gpus and (cause := await self.gpus.find_context_error()):
            self._report_fault(ReplicaError(ErrorKind.NEEDS_RESTART, f"its CUDA context is unusable: {cause}"))
            await asyncio.sleep(0)  # the fault is handled before the caller has its response

    async def wait_for_calls(self) -> None:
        while self._server.requests or threads.running_calls:
            await asyncio.sleep(CALL_POLL_INTERVAL_S)

    async def suspend_process(self) -> None:
        assert self.gpus is not None
        with _translate_errors(activity="suspending"):
            await self._runner.run_hooks("on_suspend")
            await self.gpus.suspend()
        self._is_suspended = True

    async def resume_process(self) -> None:
        assert self.gpus is not None
        with _translate_errors(activity="resuming"):
            await self.gpus.resume()
            self._is_suspended = False
            await self._runner.run_hooks("on_resume")

    async def stop_model(self) -> None:
        """A hook may call CUDA, which blocks in a process that is checkpointed."""
        if not (self._is_suspended and self.gpus and self.gpus.has_context):
            with _translate_errors():
                await asyncio.wait_for(self._runner.stop(), STOP_TIMEOUT_S)

    @property
    def _runner(self) -> ModelRunner:
        assert self._server.runner is not None
        return self._server.runner
