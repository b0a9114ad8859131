"""Each change to a deployment's record, as a pure function."""

from __future__ import annotations

from dataclasses import replace

from cortexgrid_nb.errors import Conflict
from cortexgrid_nb.store.documents import DeploymentRecord, Failure, Release, ScalingOptions, Update

MAX_HISTORY = 20


def propose_release(
    record: DeploymentRecord, release: Release, num_replicas: int | None, pinned: bool | None, *, is_failed: bool
) -> DeploymentRecord:
    """Make `release` the candidate, unless it would change nothing."""
    is_same_count = num_replicas == _get_deployed_count(record)
    options = ScalingOptions(record.candidate_options.num_replicas if is_same_count else num_replicas, pinned)
    if record.candidate and release.classify_update(record.candidate) is Update.NONE:
        return replace(record, candidate_options=options)
    if record.release and not is_failed and release.classify_update(record.release) is Update.NONE:
        return _apply_options(replace(record, candidate=None, candidate_options=options, failure=None))
    return replace(record, candidate=release, candidate_options=options, failure=None)


def add_environment(record: DeploymentRecord, release: Release, variables: dict[str, str] | None) -> DeploymentRecord:
    """Also drop the variables that no release refers to any more."""
    used_keys = {kept.environment for kept in (*record.active_releases, *record.history)}
    environments = {key: value for key, value in record.environments.items() if key in used_keys}
    if release.environment and variables is not None:
        environments[release.environment] = variables
    return replace(record, environments=environments)


def propose_rollback(record: DeploymentRecord, release_id: str) -> DeploymentRecord:
    """The code goes back; the serving options stay."""
    if not (record.history and record.release):
        raise Conflict(f"{record.ref} has served no earlier version to roll back to")
    candidate = replace(record.history[-1].copy_serving_options(record.release), id=release_id, rolls_back=True)
    return replace(record, candidate=candidate, candidate_options=ScalingOptions(), failure=None)


def propose_version(record: DeploymentRecord, release: Release) -> DeploymentRecord:
    """Like a rollback to a chosen version, after which a plain rollback returns to the present one."""
    if present := next(iter(record.active_releases), None):
        version_id = record.get_version_id(release)
        served = (r for r in (present, *reversed(record.history)) if record.get_version_id(r) == version_id)
        release = replace(release.copy_serving_options(present), environment=next(served, present).environment)
    return replace(record, candidate=release, candidate_options=ScalingOptions(), failure=None)


def withdraw_candidate(record: DeploymentRecord, release_id: str) -> DeploymentRecord:
    if record.candidate is None or record.candidate.id != release_id:
        return record
    return replace(record, candidate=None, candidate_options=ScalingOptions())


def commit_release(record: DeploymentRecord, release: Release) -> DeploymentRecord:
    """Record that `release` has loaded."""
    previous, history = record.release, record.history
    if previous and previous.id == release.id:
        is_recovered = record.failure and record.failure.release.id == release.id
        return replace(record, failure=None) if is_recovered else record
    is_new_instance = previous is None or bool(release.list_instance_changes(previous))
    if release.rolls_back:
        history = history[:-1]
    elif previous and (release.content != previous.content or is_new_instance):
        history = (*history, previous)[-MAX_HISTORY:]
    if is_new_instance:
        record = replace(record, peak_vram_mib=None, cannot_suspend=False)
    record = replace(_apply_options(record), release=release, history=history, failure=None)
    return withdraw_candidate(record, release.id)


def fail_release(record: DeploymentRecord, release: Release, message: str) -> DeploymentRecord:
    return replace(withdraw_candidate(record, release.id), failure=Failure(release, message))


def set_replica_count(record: DeploymentRecord, num_replicas: int) -> DeploymentRecord:
    """It also replaces the count of a deploy that is still loading."""
    record = replace(record, num_replicas=num_replicas, deployed_num_replicas=_get_deployed_count(record))
    return replace(record, candidate_options=replace(record.candidate_options, num_replicas=None))


def _get_deployed_count(record: DeploymentRecord) -> int:
    """Return the `num_replicas` of the last deploy, whether or not it has loaded."""
    return record.candidate_options.num_replicas or record.deployed_num_replicas or record.num_replicas


def _apply_options(record: DeploymentRecord) -> DeploymentRecord:
    options = record.candidate_options
    if options.num_replicas is not None:
        record = replace(record, num_replicas=options.num_replicas, deployed_num_replicas=options.num_replicas)
    pinned = record.pinned if options.pinned is None else options.pinned
    pinned_until = record.pinned_until if options.pinned is None else None
    return replace(record, pinned=pinned, pinned_until=pinned_until, candidate_options=ScalingOptions())
