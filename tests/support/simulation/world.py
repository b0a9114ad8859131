"""A `ServeBackend`, a store and a `ControllerLink` in memory, with random latencies."""

import asyncio
import itertools
from collections import Counter

from cortexgrid_nb.errors import NotFound, ServiceError
from cortexgrid_nb.gpu.driver import GPU
from cortexgrid_nb.placement.snapshot import WHOLE, Node
from cortexgrid_nb.protocol.schemas import PROTOCOL, ControllerInfo
from cortexgrid_nb.runtime.backend import ApplicationStatus, NodeResources
from cortexgrid_nb.runtime.controller.api import ControllerAPI
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.service import ControllerService
from cortexgrid_nb.runtime.controller.sharing import SharingAPI
from cortexgrid_nb.runtime.messages import NodeReport
from cortexgrid_nb.store.documents import DeploymentRecord, get_record_key
from cortexgrid_nb.store.reservations import Machine
from cortexgrid_nb.store.store import decode_document, encode_document
from support.simulation.clock import LoopClock
from support.simulation.replica import SimulatedReplica
from support.simulation.router import SimulatedRouter

KERNEL_PID = 1
SERVE_INTERVAL_S = 0.2


class ServeRestarting(Exception):
    """The one error, besides the store's, that the controller may log."""


class MemoryStore:
    def __init__(self, world):
        self.documents, self.is_down, self._world = {}, False, world

    async def read(self, key, kind):
        await self._world.delay()
        if key not in self.documents:
            raise NotFound(key)
        return decode_document(self.documents[key], kind, key)

    async def read_all_tolerant(self, prefix, kind):
        return {key: await self.read(key, kind) for key in list(self.documents) if key.startswith(prefix)}, {}

    async def write(self, key, document):
        await self._check_availability()
        self.documents[key] = encode_document(document)
        await self._world.delay()

    async def delete(self, key):
        await self._check_availability()
        self.documents.pop(key, None)
        await self._world.delay()

    def find_record(self, ref):
        data = self.documents.get(get_record_key(ref))
        return data and decode_document(data, DeploymentRecord, str(ref))

    async def _check_availability(self):
        await self._world.delay()
        if self.is_down:
            raise ServiceError("the store is down")


class World:
    def __init__(self, rng, gpu_sizes_gib):
        """`gpu_sizes_gib` has the number of GPUs and their size for each node."""
        self.rng, self.ids, self.counts, self.violations = rng, itertools.count(100), Counter(), []
        self.nodes = {
            f"n{index}": Node(f"n{index}", f"n{index}", f"10.0.0.{index}", count, gib * 1024, 4 * WHOLE, 64 * 1024)
            for index, (count, gib) in enumerate(gpu_sizes_gib)
        }
        self.applications, self.replicas, self.store = {}, [], MemoryStore(self)
        self.leases, self.ray_work, self.kernel_mib = set(), set(), Counter()
        self.job_runs, self.reserved_mib, self.dead_holders = Counter(), Counter(), set()
        self.requested_bundles = []
        self.checkpoint_failure_rate, self.is_index_down = 0, False
        self.clock, self._controller_calls = LoopClock(), set()
        self.controller = None
        self.restart_controller()
        self.router = SimulatedRouter(self)
        self.call_model = self.router.call_model
        self.apply_routes, self.watch_routes = self.router.apply_routes, self.router.watch_routes
        self._serve_loop = asyncio.create_task(self._run_serve_loop())

    def now(self):
        return self.clock.now()

    async def delay(self):
        await asyncio.sleep(self.rng.expovariate(200) if self.rng.random() < 0.98 else self.rng.uniform(0, 0.5))

    def restart_controller(self):
        if self.controller:
            self.controller.stop()
            for task in (*self._controller_calls, *self.service._startup_steps.values()):
                task.cancel()
        self.controller = Controller(self, self.store, self.clock)
        self.service, self.api = ControllerService(self.controller), ControllerAPI(self.controller)

    async def call(self, method, *arguments):
        result = await self.call_controller(lambda service: getattr(service, method.__name__)(*arguments))
        await self.delay()
        return result

    async def call_controller(self, call):
        """Like `ControllerLink`, repeat a call that a restart interrupts."""
        while True:
            await self.delay()
            self._controller_calls.add(task := asyncio.create_task(call(self.service)))
            task.add_done_callback(self._controller_calls.discard)
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()

    async def call_api(self, method_name, *arguments, **keywords):
        async def call(service):
            api = next(api for api in (self.api, SharingAPI(self.controller)) if hasattr(api, method_name))
            await service.wait_until_ready()
            return await getattr(api, method_name)(*arguments, **keywords)

        return await self.call_controller(call)

    def list_holders(self, node, gpu_id):
        return [r for r in self.replicas if r.holds_gpu and r.node == node and gpu_id in r.assignment.gpu_ids]

    def get_used_mib(self, node, gpu_id):
        return self.kernel_mib[node, gpu_id] + sum(r.assignment.vram_mib for r in self.list_holders(node, gpu_id))

    def allocate_gpu(self, replica):
        """Return False if the memory is not free. That is the controller's fault only if other replicas hold it."""
        assignment, size_mib = replica.assignment, self.nodes[replica.node].gpu_memory_mib
        assert assignment.node == replica.node
        for gpu_id in assignment.gpu_ids:
            holders = self.list_holders(replica.node, gpu_id)
            if assignment.share + sum(holder.assignment.share for holder in holders) > WHOLE:
                self.violations.append(
                    f"{replica.id} overcommits GPU {gpu_id} of {replica.node} with {[h.id for h in holders]}"
                )
            held_mib = assignment.vram_mib + sum(holder.assignment.vram_mib for holder in holders)
            if held_mib + self.reserved_mib[replica.node, gpu_id] > size_mib:
                self.violations.append(f"{replica.id} takes reserved memory of GPU {gpu_id} of {replica.node}")
            if (replica.node, gpu_id) not in self.leases:
                self.violations.append(f"{replica.id} uses GPU {gpu_id} of {replica.node} without a lease")
            if assignment.vram_mib + self.get_used_mib(replica.node, gpu_id) > size_mib:
                self.counts["out of memory"] += 1
                return False
        replica.holds_gpu = True
        return True

    def get_info(self):
        return ControllerInfo(protocol=PROTOCOL, ray="", python=(3, 14))

    async def start_replica(self, spec, release, environment):
        await self.delay()
        if self.rng.random() < 0.01:
            raise ServeRestarting
        self.applications[spec.app_name] = spec
        await self.delay()

    async def delete_application(self, app_name):
        await self.delay()
        self.applications.pop(app_name, None)

    async def list_applications(self):
        await self.delay()
        running = {replica.spec.app_name for replica in self.replicas}
        return {
            name: ApplicationStatus(is_running=name in self.applications, is_deleting=name not in self.applications)
            for name in sorted({*running, *self.applications})
        }

    async def kill_replica(self, node, process):
        await self.delay()
        for replica in self.replicas:
            if replica.process == process:
                replica.exit("killed")
                replica.kill_child()

    async def list_nodes(self):
        await self.delay()
        busy = Counter(node for node, _ in (*self.leases, *self.ray_work))
        cpus = {
            node: sum(r.assignment.cpus for r in self.replicas if r.is_alive and r.node == node) for node in self.nodes
        }
        return [
            NodeResources(
                node=node,
                free_gpus=node.gpu_count - busy[key],
                free_cpus=node.cpus - cpus[key],
                free_ram_mib=node.ram_mib,
            )
            for key, node in self.nodes.items()
        ]

    async def watch_node(self, node, replicas, holders, timeout_s):
        await asyncio.sleep(self.rng.uniform(timeout_s / 2, timeout_s))
        for replica in self.replicas:
            if replica.node == node and not replica.is_alive:
                replica.kill_child()
        gpus = []
        for gpu_id in range(self.nodes[node].gpu_count):
            process_mib = {r.child_pid or r.process.pid: r.assignment.vram_mib for r in self.list_holders(node, gpu_id)}
            if self.kernel_mib[node, gpu_id]:
                process_mib[KERNEL_PID] = self.kernel_mib[node, gpu_id]
            size_mib, used_mib = self.nodes[node].gpu_memory_mib, sum(process_mib.values())
            gpus.append(
                GPU(uuid=f"{node}-{gpu_id}", name="", total_mib=size_mib, used_mib=used_mib, process_mib=process_mib)
            )
        return NodeReport(
            gpu_uuids=tuple(gpu.uuid for gpu in gpus),
            gpus=tuple(gpus),
            process_names={pid: "python" for gpu in gpus for pid in gpu.process_mib},
            replica_pids=frozenset(r.child_pid or r.process.pid for r in self.replicas if r.process in replicas),
            ancestor_pids={pid: frozenset([pid]) for gpu in gpus for pid in gpu.process_mib},
            live_holders=frozenset(holders) - self.dead_holders,
            exited_holders=frozenset(holders) & self.dead_holders,
            machine=Machine(node, node),
            exited=frozenset(replicas) - {replica.process for replica in self.replicas if replica.is_alive},
            total_ram_mib=64 * 1024,
            checkpoint_error="",
        )

    def stop_monitor(self, node):
        self.counts["stopped monitors"] += 1

    async def request_capacity(self, bundles):
        self.requested_bundles = bundles

    async def list_leases(self):
        return set(self.leases)

    async def acquire_lease(self, node):
        await self.delay()
        free = [(node.id, index) for index in range(node.gpu_count)]
        if free := [gpu for gpu in free if gpu not in self.leases and gpu not in self.ray_work]:
            self.leases.add(gpu := self.rng.choice(free))
            return gpu[1]
        return None

    async def release_lease(self, node, gpu_id):
        if self.list_holders(node, gpu_id):
            self.violations.append(f"the lease on GPU {gpu_id} of {node} was released while a replica holds it")
        self.leases.remove((node, gpu_id))

    async def _run_serve_loop(self):
        """Serve starts another process for an application whose own has died, and ends that of a deleted one."""
        while True:
            await asyncio.sleep(SERVE_INTERVAL_S)
            for replica in self.replicas:
                if replica.spec.app_name not in self.applications and self.rng.random() < 0.3:
                    replica.exit("its application was deleted")
            self.replicas = [replica for replica in self.replicas if replica.is_alive or replica.holds_gpu]
            running = {replica.spec.app_name for replica in self.replicas if replica.is_alive}
            for name, spec in self.applications.items():
                if name not in running and self.rng.random() < 0.7:
                    self.replicas.append(SimulatedReplica(self, spec))
