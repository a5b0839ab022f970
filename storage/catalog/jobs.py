"""The catalog's record of background precompute. A job names documents whose texts are already stored."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import job_documents, jobs
from storage.keys import Scope

JobStatus = Literal["queued", "running", "completed", "failed", "cancelled"]

_LOOK_AHEAD = 256  # steps, of which other replicas have reserved one each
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


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database, self._last_tenant = database, ""

    def page(self, tenant: str, limit: int, *, only: str | None = None, after: str | None = None) -> list[Job]:
        """Newest first."""
        query = sa.select(jobs).filter_by(tenant=tenant).order_by(jobs.c.number.desc()).limit(limit)
        if only is not None:
            query = query.filter_by(id=only)
        with self._database.transaction() as connection:
            if after is not None:
                last = connection.scalar(sa.select(jobs.c.number).filter_by(tenant=tenant, id=after))
                query = query.where(jobs.c.number < (last or 0))
            return [_job(connection, row) for row in connection.execute(query).all()]

    def cancel(self, tenant: str, name: str) -> None:
        """A finished job stays as it is."""
        with self._database.writing() as connection:
            own = jobs.update().filter_by(tenant=tenant, id=name).where(_UNFINISHED)
            number = connection.scalar(own.values(status="cancelled").returning(jobs.c.number))
            connection.execute(job_documents.delete().filter_by(job=number, error=None))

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
        return Step(row.id, row.number, row.position, Scope(row.tenant, row.salt), row.collection, row.document)

    def _waiting(self) -> Iterator[sa.Row[*tuple[Any, ...]]]:
        """The first few steps of each job in turn. One query for all jobs would sort every step that is left."""
        in_turn = (jobs.c.tenant <= self._last_tenant, jobs.c.tenant, jobs.c.number)
        unfinished = sa.select(jobs.c.number).where(_UNFINISHED).order_by(*in_turn).limit(_LOOK_AHEAD)
        steps = (
            sa.select(jobs, job_documents.c.position, job_documents.c.id.label("document"))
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
                failed = connection.scalar(sa.select(left))
                connection.execute(job.where(_UNFINISHED).values(status="failed" if failed else "completed"))


def add_job(connection: sa.Connection, scope: Scope, collection: str, ids: Sequence[str]) -> Job:
    fields = {"tenant": scope.tenant, "salt": scope.salt, "collection": collection, "total": len(ids), "completed": 0}
    new = jobs.insert().values(id=f"job-{uuid.uuid4().hex}", status="queued", created=int(time.time()), **fields)
    row = connection.execute(new.returning(jobs)).one()
    steps = [{"job": row.number, "position": position, "id": name} for position, name in enumerate(ids)]
    connection.execute(job_documents.insert(), steps)
    return _job(connection, row)


def _job(connection: sa.Connection, row: sa.Row[*tuple[object, ...]]) -> Job:
    failed = sa.select(job_documents.c.id, job_documents.c.error).filter_by(job=row.number).order_by("position")
    errors = [JobError(*found) for found in connection.execute(failed.where(job_documents.c.error.is_not(None)))]
    return Job(row.id, row.status, row.collection, row.created, row.total, row.completed, errors)
