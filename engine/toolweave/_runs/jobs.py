"""From what a caller or a model sent to a job. What is unfit to run is refused before anything is recorded."""

from collections.abc import Mapping

from toolweave._runs.order import Job
from toolweave._runs.result import ErrorKind, RunError
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.values.encoding import NotJson, encode, mend
from toolweave_bridge.values.nesting import check_depth
from toolweave_sandbox.wire import MAX_VALUE_BYTES

MAX_SOURCE_BYTES = 1 << 20


class Unfit(Exception):
    def __init__(self, job: Job, kind: ErrorKind, message: str) -> None:
        self.job, self.error = job, RunError(kind, message)


def script_job(code: str, inputs: bytes = b"{}") -> Job:
    source = mend(code[: MAX_SOURCE_BYTES + 1])
    if len(source.encode()) > MAX_SOURCE_BYTES:
        raise Unfit(Job(source=""), "budget", "The script passed the source limit of 1 MiB. Pass data as inputs.")
    return Job(source=source, inputs=inputs)


def call_job(name: str, arguments: object) -> Job:
    if name == CODEMODE:
        code = arguments.get("code") if isinstance(arguments, Mapping) else None
        if not isinstance(code, str):
            raise Unfit(Job(source=""), "script", f"{CODEMODE} takes the script as a string in `code`")
        return script_job(code)
    job = Job(tool=mend(name))
    try:
        job.inputs = encode({} if arguments is None else arguments)
        if len(job.inputs) > MAX_VALUE_BYTES:
            raise NotJson("they take more than 64 MiB")
        check_depth(job.inputs)
    except NotJson as error:
        raise Unfit(job, "script", f"Invalid arguments for {mend(name[:256])}: {error}") from None
    return job
