"""The catalog's record of background precompute. A job names documents whose texts are already stored."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, get_args

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.numbers import among, inserted
from storage.db.schema import job_documents, jobs
from storage.keys import Scope, place_of
from storage.search.bounds import UNBOUNDED, Bounds

JobStatus = Literal["queued", "running", "completed", "failed", "cancelled"]

_FOLLOWING = 7
_LOOK_AHEAD = 256  # steps, of which other replicas have reserved one each
_KEPT_SECONDS, _KEPT_JOBS = 7 * 24 * 3600, 10_000  # finished ones, for each tenant
_ERRORS_A_PAGE = 10_000
_UNFINISHED = jobs.c.status.in_(["queued", "running"])


@dataclass(frozen=True)
class JobError:
    id: str
    message: str


@dataclass(frozen=True)
class Job:
    id: str
    status: JobStatus
    collection: str
    created: int
    total: int
    completed: int
    errors: list[JobError]


@dataclass(frozen=True)
class Step:
    """One document of a job."""

    job: str
    number: int
    position: int
    scope: Scope
    collection: str
    document: str
    attempts: int
    """A weighted count of those that a process has begun and not outlived."""
    following: Sequence[str]
    """The job's next few documents."""


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database, self._last_tenant = database, ""

    def page(
        self, tenant: str, limit: int, *, only: str | None = None, after: str | None = None, bounds: Bounds = UNBOUNDED
    ) -> tuple[list[Job], bool]:
        """Newest first, and whether more follow. Many errors make for a shorter page."""
        own = (jobs.c.tenant == tenant, jobs_within(bounds))
        query = sa.select(jobs).where(*own).order_by(jobs.c.number.desc()).limit(limit + 1)
        if only is not None:
            query = query.filter_by(id=only)
        with self._database.transaction() as connection:
            if after is not None:
                last = connection.scalar(sa.select(jobs.c.number).where(*own, jobs.c.id == after))
                query = query.where(jobs.c.number < (last or 0))
            rows, found, errors = connection.execute(query).all(), list[Job](), 0
            while len(found) < min(limit, len(rows)) and errors < _ERRORS_A_PAGE:
                found.append(_job(connection, rows[len(found)]))
                errors += len(found[-1].errors)
        return found, len(rows) > len(found)

    def count(self) -> dict[str, int]:
        """Of all tenants' jobs, by status."""
        with self._database.transaction() as connection:
            counts = connection.execute(sa.select(jobs.c.status, sa.func.count()).group_by(jobs.c.status))
            return dict.fromkeys(get_args(JobStatus), 0) | {row[0]: row[1] for row in counts}

    def prune(self) -> None:
        old = jobs.c.finished < time.time() - _KEPT_SECONDS
        with self._database.transaction() as connection:
            if not connection.scalar(sa.select(sa.exists().where(old))):
                return
        with self._database.writing() as connection:
            _remove(connection, sa.select(jobs.c.number).where(old))

    def start_step(self) -> Step | None:
        """The next tenant's first document that no other replica has. It comes again until it is finished."""
        waiting = self._waiting()
        if (
            row := next((one for one in waiting if self._database.reserve(one.number << 32 | one.position)), None)
        ) is None:
            self._database.reserve(None)
            return None
        self._last_tenant = row.tenant
        if row.status == "queued":
            with self._database.writing() as connection:
                connection.execute(jobs.update().filter_by(number=row.number, status="queued").values(status="running"))
        scope = Scope(row.tenant, row.salt)
        following = [one.document for one in islice(waiting, _FOLLOWING) if one.number == row.number]
        return Step(row.id, row.number, row.position, scope, row.collection, row.document, row.attempts, following)

    def is_wanted(self, step: Step) -> bool:
        own = sa.select(job_documents).filter_by(job=step.number, position=step.position)
        with self._database.transaction() as connection:
            return bool(connection.scalar(sa.select(own.exists())))

    def set_attempts(self, step: Step, attempts: int) -> None:
        own = job_documents.update().filter_by(job=step.number, position=step.position)
        with self._database.writing() as connection:
            connection.execute(own.values(attempts=attempts))

    def _waiting(self) -> Iterator[sa.Row[*tuple[Any, ...]]]:
        """The first few steps of each job in turn. One query for all jobs would sort every step that is left."""
        in_turn = (jobs.c.tenant <= self._last_tenant, jobs.c.tenant, jobs.c.number)
        unfinished = sa.select(jobs.c.number).where(_UNFINISHED).order_by(*in_turn).limit(_LOOK_AHEAD)
        steps = (
            sa.select(jobs, *job_documents.c["position", "attempts"], job_documents.c.id.label("document"))
            .join(job_documents)
            .where(job_documents.c.error.is_(None))
            .order_by(job_documents.c.position)
        )
        with self._database.transaction() as connection:
            numbers = connection.scalars(unfinished).all()
        for number in numbers:
            with self._database.transaction() as connection:
                rows = connection.execute(steps.where(jobs.c.number == number).limit(_LOOK_AHEAD)).all()
            yield from rows

    def finish_step(self, step: Step, error: str | None) -> None:
        own, job = {"job": step.number, "position": step.position}, jobs.update().filter_by(number=step.number)
        with self._database.writing() as connection:
            if error:
                connection.execute(job_documents.update().filter_by(**own).values(error=error))
            elif connection.execute(job_documents.delete().filter_by(**own)).rowcount:  # two servers may take a step
                connection.execute(job.values(completed=jobs.c.completed + 1))
            left = sa.exists().where(job_documents.c.job == step.number)
            if not connection.scalar(sa.select(left.where(job_documents.c.error.is_(None)))):
                status = "failed" if connection.scalar(sa.select(left)) else "completed"
                connection.execute(job.where(_UNFINISHED).values(status=status, finished=int(time.time())))


def jobs_within(bounds: Bounds) -> sa.ColumnElement[bool]:
    """Under a filter only those that were sent under the same bounds, as any other may count documents outside."""
    if bounds.filter is not None:
        return jobs.c.bounds == place_of(bounds.spelling)
    return sa.true() if bounds.collections is None else jobs.c.collection.in_(bounds.collections)


def cancel_jobs(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> None:
    own = sa.select(jobs.c.number).where(_UNFINISHED, *conditions)
    connection.execute(job_documents.delete().filter_by(error=None).where(job_documents.c.job.in_(own)))
    connection.execute(
        jobs.update().where(_UNFINISHED, *conditions).values(status="cancelled", finished=int(time.time()))
    )


def _remove(connection: sa.Connection, select: sa.Select[Any]) -> None:
    numbers = connection.scalars(select).all()
    connection.execute(job_documents.delete().where(among(connection, job_documents.c.job, numbers)))
    connection.execute(jobs.delete().where(among(connection, jobs.c.number, numbers)))


def add_job(connection: sa.Connection, scope: Scope, collection: str, ids: Sequence[str], *, done: bool = False) -> Job:
    fields = {"tenant": scope.tenant, "salt": scope.salt, "collection": collection, "total": len(ids), "completed": 0}
    fields |= {"id": f"job-{uuid.uuid4().hex}", "status": "queued", "created": int(time.time())}
    fields |= {"bounds": place_of(scope.bounds)} if scope.bounds else {}
    fields |= {"status": "completed", "completed": len(ids), "finished": fields["created"]} if done else {}
    row = connection.execute(sa.select(jobs).filter_by(number=inserted(connection, jobs, fields))).one()
    finished = sa.select(jobs.c.number).filter_by(tenant=scope.tenant).where(~_UNFINISHED)
    _remove(connection, finished.order_by(jobs.c.number.desc()).offset(_KEPT_JOBS))
    steps = [{"job": row.number, "position": position, "id": name} for position, name in enumerate(ids)]
    if not done:
        connection.execute(job_documents.insert(), steps)
    return _job(connection, row)


def _job(connection: sa.Connection, row: sa.Row[*tuple[object, ...]]) -> Job:
    failed = sa.select(job_documents.c.id, job_documents.c.error).filter_by(job=row.number).order_by("position")
    errors = [JobError(*found) for found in connection.execute(failed.where(job_documents.c.error.is_not(None)))]
    return Job(row.id, row.status, row.collection, row.created, row.total, row.completed, errors)
