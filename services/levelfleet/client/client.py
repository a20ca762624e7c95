"""The Python API. The commands are a thin layer over it."""

import json
import os
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from levelfleet.client.connection import Connection
from levelfleet.client.handle import JobHandle
from levelfleet.client.housekeeping import find_ids
from levelfleet.client.importing import files_to_import, parts_of
from levelfleet.client.job_folder import job_or_folder
from levelfleet.client.listing import JobFilter, Words, every_job
from levelfleet.client.uploads import load_for_cluster, with_uploads
from levelfleet.cluster.addresses import LOOPBACK, with_port
from levelfleet.core.errors import ClusterError, JobFailed, explain_missing_libraries, require
from levelfleet.core.links import dashboard_link
from levelfleet.core.naming import is_id, printable
from levelfleet.exporting.results import Comparison
from levelfleet.jobs.status import JobStatus, LogLine, Phase, Profile
from levelfleet.spec.base import JobSpec
from levelfleet.spec.job import SpecSource
from levelfleet.spec.reading import plain
from levelfleet.spec.values import blame, whole_number
from levelfleet.store.home import Home, PathLike
from levelfleet.transport.messages import from_message
from levelfleet.transport.rpc import Credentials, chunks
from levelfleet.transport.status import job_status
from levelfleet.transport.v1 import jobs_pb2 as pb

if TYPE_CHECKING:
    from pandas import DataFrame

    from levelfleet.client.comparing import Jobs


def checkpoint_step(written: int | str | None) -> int | None:
    with blame("the step"):
        steps = None if written is None else whole_number(written)
        if steps is not None and not 0 < steps < 2**63:
            raise ValueError("must be above 0, and one that the job has reached")
    return steps


class Client:
    """Talks to the cluster at `address`, or else to the one that runs in `home`."""

    def __init__(
        self, address: str | None = None, token: str | None = None, *, home: PathLike | None = None
    ) -> None:
        self._home = Home(home)
        self._stop_cluster: Callable[[], object] = lambda: None
        self._is_running: Callable[[], bool] = lambda: True
        self.dashboard: str | None = None
        self.dashboard_link: str | None = None
        self.page: str | None = None
        local = self._home.cluster()
        if address:
            address = with_port(address)
        elif not local:
            self._refuse_another_hosts()
            raise ClusterError(
                f"no cluster is running in {self._home.path}; start one with `levelfleet up`, or "
                "give --home or --address"
            )
        # The home's token goes only to the home's own cluster.
        own = (None, local.address, local.address.replace(LOOPBACK, "localhost")) if local else ()
        self._is_own = address in own
        self._submitted: set[str] = set()
        if local and self._is_own:
            self.dashboard, self.page = local.dashboard or None, local.page or None
            token = token or self._home.token()
            self.dashboard_link = dashboard_link(local.dashboard, token or "") or None
        locate = (lambda: address) if address else self._locate
        credentials = Credentials.from_environment(token)
        self._connection = Connection(locate, credentials, trusted=not address)

    @classmethod
    def local(
        cls,
        home: PathLike | None = None,
        *,
        cpus: int | None = None,
        gpus: int | None = None,
        redis_url: str | None = None,
    ) -> "Client":
        """Starts a cluster on this machine. It ends on `close`, or with this process."""
        require("ray")
        from levelfleet.cluster.private import PrivateCluster

        folder = Home(home).or_free_sibling()
        redis_url = redis_url or os.environ.get("LEVELFLEET_REDIS_URL")
        cluster = PrivateCluster(folder, cpus=cpus, gpus=gpus, redis_url=redis_url)
        try:
            for note in cluster.info.notes:
                warnings.warn(note, stacklevel=2)
            client = cls(home=folder.path)
        except BaseException:
            cluster.stop()
            raise
        client._stop_cluster = weakref.finalize(client, cluster.stop)
        client._is_running = cluster.is_running
        return client

    @property
    def address(self) -> str:
        return self._connection.address

    @property
    def home(self) -> Path:
        return self._home.path

    def submit(
        self, spec: SpecSource, overrides: Mapping[str, Any] | list[str] | None = None
    ) -> "Job":
        """Queues a job. `spec` is a mapping, a `JobSpec`, or the path of a YAML or JSON file."""
        resolved = self.prepare(spec, overrides).model_dump_json()
        request = pb.SubmitRequest(spec=resolved, request_id=uuid.uuid4().hex)
        self._submitted.add(job_id := self._connection.call("Submit", request).id)
        return Job(self, job_id)

    def prepare(
        self, spec: SpecSource, overrides: Mapping[str, Any] | list[str] | None = None
    ) -> JobSpec:
        """The spec as `submit` sends it: resolved, and with the files that it names uploaded."""
        return with_uploads(
            load_for_cluster(spec, overrides or (), self.job, is_remote=True), self._upload
        )

    @explain_missing_libraries()
    def compare(
        self, jobs: "Jobs", suite: str | None = None, interval: str | None = None
    ) -> Comparison:
        """Aggregates evaluated jobs, or pipelines of them. A mapping names their methods."""
        from levelfleet.client.comparing import by_method, compare_jobs

        named = by_method(jobs, lambda job: job_or_folder(job, self.job))
        return compare_jobs(named, suite, interval)

    @explain_missing_libraries()
    def runs(self, jobs: "Jobs | None" = None) -> "DataFrame":
        """A row for each run on each game, with its options. By default, of every job."""
        from levelfleet.client import frames
        from levelfleet.client.comparing import by_method

        jobs = frames.studies_among(self.jobs()) if jobs is None else jobs
        return frames.runs(by_method(jobs, lambda job: job_or_folder(job, self.job)))

    def job(self, job_id: str) -> "Job":
        """By its id, the start of its id, or its name."""
        if not is_id(job_id):
            (job_id,) = find_ids(self._connection.call, [job_id])
        return Job(self, job_id)

    def import_job(
        self, folder: PathLike, *, trust_code: bool = False, new_id: bool = False
    ) -> "Job":
        """Takes in another home's download. Its code runs only with `trust_code`, or once trusted.

        It keeps its id, unless it is to have a `new_id`.
        """
        files, request_id = files_to_import(folder), uuid.uuid4().hex
        end = pb.ImportOptions(trust_code=trust_code, new_id=new_id, request_id=request_id)

        def send() -> str:
            parts = chain(parts_of(files), [pb.ImportPart(end=end)])
            return self._connection.open_stream("Import", parts).id

        job_id = self._connection.retry(send)
        self._submitted |= {job_id} if trust_code else set()
        return Job(self, job_id)

    def jobs(
        self, *, state: Words = None, tag: Words = None, game: Words = None, method: Words = None
    ) -> list[JobStatus]:
        """Every job that fits, oldest first. Their experts, results and scores are left out."""
        wanted = JobFilter(state, tag, game, method)
        return list(map(job_status, wanted.apply(every_job(self._connection.call))))

    def close(self) -> None:
        self._connection.close()
        self._stop_cluster()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _upload(self, data: bytes) -> str:
        def send() -> str:
            parts = (pb.Chunk(data=chunk) for chunk in chunks(data))
            return self._connection.open_stream("Upload", parts).name

        return self._connection.retry(send)

    def _locate(self) -> str | None:
        if not self._is_running():
            raise ClusterError(f"the local cluster has stopped; its logs are in {self._home.logs}")
        if info := self._home.cluster():
            return info.address
        self._refuse_another_hosts()
        return None

    def _refuse_another_hosts(self) -> None:
        if (owner := self._home.foreign_owner()) and not self._home.claims.is_silent(owner):
            raise ClusterError(
                f"{self._home.path} is in use on {owner}, and this host can only read it, as with "
                f"`levelfleet jobs`. To run a command there, put `{owner.way_there}` before it"
            )


class Job(JobHandle):
    """A handle on one job of a cluster."""

    def __init__(self, client: Client, job_id: str) -> None:
        self.id, self.is_own = job_id, client._is_own or job_id in client._submitted
        self._client = client  # keeps a local cluster alive
        self._connection = client._connection
        self._request = pb.JobRequest(job_id=printable(job_id))

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def watch(self, timeout: float | None = None) -> Iterator[JobStatus]:
        """The job whenever it changes, until it ends. Only the last has the details."""
        return map(job_status, self._connection.stream("Watch", self._request, timeout))

    def wait(self, timeout: float | None = None, *, check: bool = True) -> JobStatus:
        """The job once it has ended. With `check`, raises `JobFailed` unless it succeeded."""
        show = self._notebook_progress()
        for status in self.watch(timeout):
            show(status)
            if status.done and check and status.state != "succeeded":
                cause = f": {status.error}" if status.error else ""
                raise JobFailed(f"job {self.id} {status.state}{cause}", status)
        return status

    def logs(self, follow: bool = False) -> Iterator[LogLine]:
        request = pb.LogsRequest(job_id=self._request.job_id, follow=follow)
        for line in self._connection.stream("Logs", request):
            request.after = line.number
            yield from_message(LogLine, line)

    def cancel(self) -> JobStatus:
        """Stops the job at a checkpoint, from which `resume` goes on."""
        return job_status(self._connection.call("Cancel", self._request))

    def resume(
        self, steps: int | str | None = None, changes: Mapping[str, Any] | None = None
    ) -> JobStatus:
        """Goes on with a job that has ended. `steps` is a new budget; `changes` has dotted keys."""
        changes = dict(changes or {}) | ({} if steps is None else {"steps": steps})
        request = pb.ResumeRequest(
            job_id=self._request.job_id,
            changes=json.dumps(plain(changes)),
            request_id=uuid.uuid4().hex,
        )
        return job_status(self._connection.call("Resume", request))

    def fork(self, at: int | str | None = None, changes: Mapping[str, Any] | None = None) -> "Job":
        """Queues a new job that goes on from the checkpoint `at` a step, or from the newest."""
        request = pb.ForkRequest(
            job_id=self._request.job_id,
            steps=checkpoint_step(at) or 0,
            changes=json.dumps(plain(dict(changes or {}))),
            request_id=uuid.uuid4().hex,
        )
        return self.member(self._connection.call("Fork", request).id)

    def trust(self) -> JobStatus:
        """Lets an imported job's code run. It can do all that you can."""
        return job_status(self._connection.call("Trust", self._request))

    def member(self, job_id: str) -> "Job":
        job = Job(self._client, job_id)
        job.is_own |= self.is_own
        return job

    def profile(self) -> Profile:
        """Where the time of its newest updates went, and whether actors or learner hold it up."""
        message = self._connection.call("DescribeProfile", self._request)
        phases = [from_message(Phase, phase) for phase in message.phases]
        return from_message(Profile, message, phases=phases)

    def files(self) -> list[str]:
        return list(self._connection.call("ListFiles", self._request).paths)

    def read(self, path: str) -> bytes:
        request = pb.DownloadRequest(job_id=self.id, path=path)
        return self._connection.retry(
            lambda: b"".join(c.data for c in self._connection.open_stream("Download", request))
        )

    def _call(self, method: str, request: Any) -> Any:
        return self._connection.call(method, request)

    def _message(self) -> pb.Job:
        return self._connection.call("Status", self._request)
