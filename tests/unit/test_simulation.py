"""Random operations and faults against the real controller. `python tests/unit/test_simulation.py N` runs N seeds."""

import asyncio
import contextlib
import json
import logging
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.simulation.clock import VirtualTimeLoop
from support.simulation.replica import CallFailed
from support.simulation.world import ServeRestarting, World

from cortexgrid_nb import Conflict, ModelRequirements, NotFound, ServiceError, ServingPhase
from cortexgrid_nb.placement.snapshot import Policy
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.messages import ProcessId
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.jobs import JobRecord
from cortexgrid_nb.store.reservations import Machine, ReservationRecord

REFS = [ModelRef(f"m{index}", "default", "user") for index in range(6)]
POLICY = Policy(idle_after_s=1, turn_after_s=4, drain_timeout_s=8, suspend_ram_gb=20)
OPERATION_COUNT = 400
WAIT_LIMIT_S = 600
HANG_S = 1e9
INJECTED_START_FAILURES = "ValueError|died 3 times while loading|a call to run has run|out of memory|pause\\(force=True"


class Simulation:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.world = World(self.rng, [(1, 12), (2, 24)])
        self.counts, self.tasks = self.world.counts, set()
        self.is_deployed = dict.fromkeys(REFS, False)
        """None while a deploy or an undeploy of that model has an unknown outcome."""
        self.undeployed_at, self.forced_at = dict.fromkeys(REFS, 0), dict.fromkeys(REFS, 0)
        """When each model was last known not to be deployed, and when a command last allowed its calls to fail."""
        self.crashed_at = dict.fromkeys(REFS, 0)
        self.existence_locks = {ref: asyncio.Lock() for ref in REFS}

    async def run(self):
        await self.world.call_api("update_policy", vars(POLICY))
        for ref in REFS:
            await self.run_operation(self.deploy, ref)
        self.world.checkpoint_failure_rate = 0.15
        operations = {self.call: 45, self.deploy: 12, self.scale: 3, self.pause: 4, self.undeploy: 1, self.hang: 2}
        operations |= {self.crash: 2, self.restart_controller: 1, self.restart: 1, self.roll_back: 1}
        operations |= {self.hold_memory: 1, self.run_ray_work: 1, self.stop_store: 0.5, self.restart_router: 0.5}
        operations |= {self.run_job: 6, self.reserve_memory: 2, self.kill_child: 1, self.drain_node: 0.5}
        for operation in self.rng.choices(list(operations), list(operations.values()), k=OPERATION_COUNT):
            self.counts[operation.__name__] += 1
            self.tasks.add(asyncio.create_task(self.run_operation(operation, self.rng.choice(REFS))))
            await asyncio.sleep(self.rng.expovariate(2))
            assert not self.world.violations, f"{self.world.violations}\n{await self.describe_grid()}"
        self.world.checkpoint_failure_rate = 0
        await asyncio.gather(*self.tasks)
        await self.check_deployed_models()
        await self.check_cleanup()
        assert not self.world.violations, f"{self.world.violations}\n{await self.describe_grid()}"
        return self.counts

    async def run_operation(self, operation, ref):
        try:
            async with asyncio.timeout(WAIT_LIMIT_S):
                await operation(ref)
        except (NotFound, Conflict, ServiceError, CallFailed) as error:
            self.counts[f"{operation.__name__}: {type(error).__name__}"] += 1
        except TimeoutError:
            pytest.fail(f"{operation.__name__} of {ref} did not end:\n{await self.describe_grid()}")

    async def describe_grid(self):
        view = await self.world.call_api("get_view")
        lines = [f"{event.time - view.now:.1f} {event.model} {event.text}" for event in view.events[-25:]]
        lines += [f"{name}: {model.phase}, {model.message}" for name, model in view.models.items()]
        lines += [f"{r.spec.ref} {r.id} {r.state} {r.lifecycle.machine.target}" for r in self.world.replicas]
        return "\n".join(lines)

    async def wait_for_view(self, ref, condition):
        while (view := (await self.world.call_api("get_view", [ref])).models.get(str(ref))) and not condition(view):
            await asyncio.sleep(0.5)
        return view

    def create_release(self):
        rng = self.rng
        fault = rng.choice([None] * 12 + ["raise", "crash", "hang"])
        content = f"{rng.random()}{rng.choice([''] * 6 + ['stateful', 'broken'])}"
        sizes = [{"vram_gb": 10}] * 5 + [{"vram_gb": 20}, {"vram_gb": 4, "num_cpus": 3}, {"vram_gb": 30, "num_gpus": 2}]
        config, requirements = {"fault": fault} if fault else {}, ModelRequirements(**rng.choice(sizes))
        setup = rng.choice(["own", "own", "child"])
        return Release(
            f"release-{rng.random()}", next(self.world.ids), "", content, setup, None, config, requirements, public=True
        )

    async def deploy(self, ref):
        release = self.create_release()
        async with self.existence_locks[ref]:
            was_deployed = self.is_deployed[ref] = self.is_deployed[ref] or None
            await self.world.call_api("deploy_release", ref, "user", release, self.rng.choice([1, 1, 1, 2]))
            self.is_deployed[ref], self.undeployed_at[ref] = (
                True,
                self.undeployed_at[ref] if was_deployed else self.world.now(),
            )
        if release.config.get("fault") == "hang" or self.rng.random() < 0.2:
            await asyncio.sleep(self.rng.uniform(0, 30 if release.config else 2))
            await self.cancel(ref, release)
        else:
            await self.wait_for_view(ref, lambda view: not view.candidate or view.candidate.id != release.id)

    async def cancel(self, ref, release):
        self.counts["cancel"] += 1
        async with self.existence_locks[ref]:
            was_deployed, self.is_deployed[ref] = self.is_deployed[ref], None
            await self.retry_api("cancel_release", ref, release.id)
            view = await self.wait_for_view(ref, lambda view: True)
            self.is_deployed[ref] = was_deployed if view and view.phase is not ServingPhase.DELETING else False

    async def undeploy(self, ref):
        async with self.existence_locks[ref]:
            self.is_deployed[ref] = None
            await self.world.call_api("undeploy_model", ref, self.choose_force(ref, 0.3))
            self.is_deployed[ref] = False
        await self.wait_for_view(ref, lambda view: view.phase is not ServingPhase.DELETING)

    async def call(self, ref):
        started_at = self.world.now()
        try:
            await self.world.call_model(ref, self.rng.choice([0.01, 0.01, 0.3, 3]))
        except CallFailed as error:
            assert self.has_injected_cause(str(error), ref, started_at), f"{ref}: {error}\n{await self.describe_grid()}"
            raise
        self.counts["responses"] += 1

    def has_injected_cause(self, message, ref, started_at):
        if message.startswith("404"):
            return not self.is_deployed[ref] or self.undeployed_at[ref] >= started_at
        if message.startswith("503"):
            return re.search(INJECTED_START_FAILURES, message)
        return message.endswith("crash") or (message.endswith("killed") and self.forced_at[ref] > started_at - 5)

    def choose_force(self, ref, probability):
        if is_forced := self.rng.random() < probability:
            self.forced_at[ref] = self.world.now()
        return is_forced

    async def run_job(self, ref):
        """An accepted job ends, has run at most once, and has run if it succeeded."""
        if not (view := await self.wait_for_view(ref, lambda view: True)) or not view.release:
            return
        world, duration_s = self.world, self.rng.choice([0.1, 1, 20])
        job = JobRecord(
            id=f"job-{next(world.ids)}",
            ref=ref,
            version=view.release.version,
            model_identity=view.release.model_identity,
            endpoint="/run",
            query=str(duration_s),
            caller="caller",
            is_trusted=True,
            key_digest="",
            submitted_at=world.now(),
        )
        status = await world.call_controller(lambda service: service.submit_job(job))
        while not status.phase.is_final:
            status, _ = await world.call_controller(lambda service: service.follow_job(job.id, b"", 10, False))
        self.counts[f"{status.phase} jobs"] += 1
        assert world.job_runs[job.id] in ((1,) if status.phase == "succeeded" else (0, 1)), status
        if world.job_runs[job.id] and status.phase == "failed":
            assert "may have run" in status.error
            is_ended = max(self.crashed_at[ref], self.forced_at[ref]) > job.submitted_at - 15
            assert is_ended, f"{status} was preempted:\n{await self.describe_grid()}"

    async def reserve_memory(self, _):
        world, (node, _), name = self.world, self.choose_gpu(), f"{self.rng.getrandbits(64):016x}"
        holder, requirements = ProcessId(next(world.ids), 0), ModelRequirements(vram_gb=8)
        record = ReservationRecord(
            id=name,
            owner="user",
            requirements=requirements,
            duration_s=1000,
            machine=Machine(node, node),
            holder=holder,
        )
        try:
            await world.call_api("create_reservation", record)
            while not (view := await world.call_api("renew_reservation", name, 10)).is_ready:
                pass
            world.reserved_mib[gpu := (node, view.gpu_ids[0])] += 8192
            held_mib = sum(replica.assignment.vram_mib for replica in world.list_holders(*gpu))
            assert held_mib + world.reserved_mib[gpu] <= world.nodes[node].gpu_memory_mib
            self.counts["reservations"] += 1
            await asyncio.sleep(self.rng.uniform(2, 10))
            world.reserved_mib[gpu] -= 8192
        finally:
            world.dead_holders.add(holder)
        while name in [view.id for view in (await world.call_api("get_view", [])).reservations]:
            await asyncio.sleep(1)

    async def kill_child(self, ref):
        for replica in [replica for replica in self.world.replicas if replica.spec.ref == ref and replica.child_pid][
            :1
        ]:
            self.crashed_at[ref] = self.world.now()
            self.counts["killed children"] += 1
            replica.kill_child()

    async def drain_node(self, _):
        try:
            await self.world.call_api("drain_node", node := self.choose_gpu()[0])
            await asyncio.sleep(self.rng.uniform(1, 10))
        finally:
            await self.retry_api("update_policy", {"drained_nodes": ()})
        self.counts[f"drained {node}"] += 1

    async def retry_api(self, *arguments):
        while True:
            with contextlib.suppress(ServiceError):
                return await self.world.call_api(*arguments)
            await asyncio.sleep(1)

    async def hang(self, ref):
        task = asyncio.create_task(self.world.call_model(ref, HANG_S))
        task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def scale(self, ref):
        await self.world.call_api("scale_model", ref, self.rng.randint(1, 3))

    async def pause(self, ref):
        await self.world.call_api("pause_model", ref, unload=self.rng.random() < 0.3, force=self.choose_force(ref, 0.1))
        await self.wait_for_view(ref, lambda view: not view.pausing)

    async def restart(self, ref):
        view = await self.wait_for_view(ref, lambda view: True)
        if view and view.release:  # a first deploy that hangs would hang again, with nobody to cancel it
            await self.world.call_api("restart_model", ref)
            self.forced_at[ref] = self.world.now()

    async def roll_back(self, ref):
        await self.world.call_api("roll_back_model", ref, f"rollback-{self.rng.random()}")

    async def crash(self, ref):
        for replica in [replica for replica in self.world.replicas if replica.spec.ref == ref][:1]:
            self.crashed_at[ref] = self.world.now()
            replica.exit("crash")

    async def restart_controller(self, _):
        self.world.restart_controller()

    async def restart_router(self, _):
        self.world.router.forget_routes()

    def choose_gpu(self):
        node = self.rng.choice(list(self.world.nodes.values()))
        return node.id, self.rng.randrange(node.gpu_count)

    async def hold_memory(self, _):
        gpu = self.choose_gpu()
        self.world.kernel_mib[gpu] += (mib := self.world.nodes[gpu[0]].gpu_memory_mib - self.world.get_used_mib(*gpu))
        await asyncio.sleep(self.rng.uniform(1, 15))
        self.world.kernel_mib[gpu] -= mib

    async def run_ray_work(self, _):
        if (gpu := self.choose_gpu()) not in self.world.leases | self.world.ray_work:
            self.world.ray_work.add(gpu)
            await asyncio.sleep(self.rng.uniform(1, 15))
            self.world.ray_work.remove(gpu)

    async def stop_store(self, _):
        self.world.store.is_down = True
        await asyncio.sleep(self.rng.uniform(0.5, 3))
        self.world.store.is_down = False

    async def check_deployed_models(self):
        """No record is lost or comes back, and each model responds with the release that its record names."""

        async def check_model(ref):
            view = await self.wait_for_view(
                ref, lambda view: not view.candidate and view.phase is not ServingPhase.DELETING
            )
            await asyncio.sleep(3)
            record = self.world.store.find_record(ref)
            assert self.is_deployed[ref] in (None, record is not None)
            assert self.is_deployed[ref] in (None, view is not None)
            if view and record and view.phase is not ServingPhase.FAILED:
                assert await self.world.call_model(ref, 0.01) == record.release.id == view.release.id
                self.counts["final responses"] += 1

        for ref in REFS:
            await self.run_operation(check_model, ref)
        assert not [name for name in self.counts if name.startswith("check_model")]

    async def check_cleanup(self):
        for ref in REFS:
            await self.run_operation(self.undeploy, ref)
        await asyncio.sleep(10)
        world = self.world
        assert (world.replicas, world.applications, world.leases) == ([], {}, set()), await self.describe_grid()
        assert not (await world.call_api("get_view")).models
        assert not any(map(world.store.find_record, REFS))


class UnexpectedErrors(logging.Handler):
    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if not (record.exc_info and isinstance(record.exc_info[1], ServiceError | ServeRestarting)):
            self.errors.append(logging.Formatter().format(record))


def simulate(seed):
    async def run():
        return await Simulation(seed).run()

    logger, handler = logging.getLogger("cortexgrid_nb.runtime.controller"), UnexpectedErrors()
    logger.addHandler(handler)
    try:
        return asyncio.run(run(), loop_factory=VirtualTimeLoop)
    finally:
        logger.removeHandler(handler)
        assert not handler.errors, handler.errors[0]


def test_no_overcommit_orphan_lost_record_or_endless_wait():
    # The order of sets, and so the course of a seed, depends on the hash seed.
    printed = subprocess.check_output([sys.executable, __file__, "6"], env=os.environ | {"PYTHONHASHSEED": "0"})
    counts = sum((Counter(json.loads(line)["counts"]) for line in printed.splitlines()), Counter())
    covered = ["deploy", "cancel", "scale", "undeploy", "hang", "crash", "restart_controller", "hold_memory"]
    covered += [
        "suspended",
        "resumed",
        "restart_router",
        "succeeded jobs",
        "failed jobs",
        "reservations",
        "killed children",
        "failed checkpoints",
        "final responses",
    ]
    assert {name: counts[name] for name in covered if counts[name] < 5} == {}
    assert counts["responses"] > counts["call"] / 2


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]) if sys.argv[2:] else 0, int(sys.argv[-1])):
        print(json.dumps({"seed": seed, "counts": simulate(seed)}), flush=True)
