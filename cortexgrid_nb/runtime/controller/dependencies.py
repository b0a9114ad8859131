"""The calls between deployed models: the planner's graph, and the checks of a deploy and an undeploy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cortexgrid_nb.errors import Conflict, DoesNotFit, InvalidRequest, NotFound
from cortexgrid_nb.placement.call_graph import explain_infeasible_chain, find_cycle
from cortexgrid_nb.placement.snapshot import CallNode, Node
from cortexgrid_nb.runtime.controller.allocations import get_requirements
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal
from cortexgrid_nb.runtime.messages import ReplicaState

type States = Mapping[str, DeploymentState]


def list_callees(state: DeploymentState) -> tuple[str, ...]:
    """Both the served release and its candidate may be calling."""
    releases = (state.record.release, state.record.candidate)
    return tuple(sorted({callee for release in releases if release for callee in release.callees}))


def index_callers(states: States) -> dict[str, tuple[str, ...]]:
    callers: dict[str, tuple[str, ...]] = {}
    for name, state in sorted(states.items()):
        for callee in list_callees(state) if state.goal is not Goal.DELETE else ():
            callers[callee] = (*callers.get(callee, ()), name)
    return callers


def create_call_graph(states: States, nodes: Sequence[Node], also: Sequence[str] = ()) -> dict[str, CallNode]:
    """Describe the models that call or are called, and those in `also`."""
    callees = {name: names for name, state in states.items() if (names := list_callees(state))}
    graph = {}
    for name in sorted({*also, *callees}.union(*callees.values())):
        if (state := states.get(name)) and (release := state.newest_release):
            statuses = [replica.status for replica in state.replicas if replica.holds_gpu]
            is_active = any(s.in_flight or s.long_call or s.state is ReplicaState.LOADING for s in statuses)
            graph[name] = CallNode(get_requirements(state, release, nodes), callees.get(name, ()), is_active)
    return graph


def check_dependencies(states: States, nodes: Sequence[Node], name: str, proposed: CallNode) -> dict[str, CallNode]:
    """Return the graph with `proposed` as `name`. Raise for a missing callee, a cycle, or a chain that cannot fit."""
    graph = create_call_graph(states, nodes, proposed.callees)
    if not proposed.callees and name not in graph:
        return graph
    graph[name] = proposed
    if cycle := find_cycle(graph, name):
        raise InvalidRequest(f"models cannot call each other in a cycle: {' -> '.join(cycle)}")
    for callee in proposed.callees:
        if callee not in states or states[callee].goal is Goal.DELETE:
            raise NotFound(f"{name} calls {callee}, which is not deployed on this grid; deploy that first")
    if reason := explain_infeasible_chain(graph, nodes, name):
        raise DoesNotFit(reason)
    return graph


def check_no_callers(states: States, name: str) -> None:
    if callers := index_callers(states).get(name):
        raise Conflict(
            f"{name} is called by {', '.join(callers)}; undeploy those first, or use undeploy(force=True) or --force"
        )
