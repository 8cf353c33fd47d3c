"""Runs the jobs of a plan as Prefect tasks in dependency order: in this process, in worker processes, or on Ray."""

import datetime
from contextlib import ExitStack
from dataclasses import dataclass
from graphlib import TopologicalSorter
from queue import SimpleQueue
from typing import Any

from prefect import State, get_run_logger, task
from prefect.futures import PrefectFuture
from prefect.states import Completed, Failed
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from phmr.core.errors import InputError, WorkError
from phmr.core.progress import print_status
from phmr.experiments.jobs import Job
from phmr.experiments.plan import ExperimentPlan
from phmr.experiments.workers import WorkerPool, get_worker_count
from phmr.stages.workspace import Workspace
from phmr.store.results import Ref
from phmr.tasks.options import TASK_OPTIONS, opaque
from phmr.tasks.ray_runner import open_ray_runner

# The task name for each stage, in order of priority. The first two run in this process while the workers start.
_TASK_NAMES = {
    "audit": "audit-dataset",
    "tokenizer": "train-tokenizer",
    "personality": "train-predictor",
    "types": "infer-types",
    "train": "train-reasoner",
}
_TRAINING_STAGES = ("personality", "train")


@task(task_run_name="{name}", **TASK_OPTIONS)
def run_job(workspace: Workspace, name: str, job: Job, pool: WorkerPool | None) -> State[Ref]:
    """Compute the result of `job` unless it is cached, in `pool` if one is given, and log its metrics."""
    ref = pool.run_job(workspace, job) if pool else job.run(workspace)
    get_run_logger().info("%s", _describe_result(workspace, name, job))
    return Completed(name="Cached" if ref.cached else "Completed", data=ref)


def _describe_result(workspace: Workspace, name: str, job: Job) -> str:
    metrics = [f"{metric.replace('_', ' ')} {value:.3g}" for metric, value in job.get_metrics(workspace).items()]
    return f"{name}: {', '.join(metrics) or 'done'}"


@dataclass(frozen=True)
class JobResults:
    """The `outputs` and task `states` of the successful jobs, and the error message of each job in `failures`."""

    outputs: list[Ref]
    states: list[State]
    failures: dict[Ref, str]


def submit_jobs(workspace: Workspace, plan: ExperimentPlan, *, keep_going: bool = False) -> JobResults:
    """Run each job of `plan` as a task once its dependencies have finished, and wait for all of them.

    With `keep_going`, a failure other than `InputError` fails only that job and those that depend on it.
    """
    with ExitStack() as stack:
        return _Scheduler(workspace, plan, stack).run(keep_going)


class _Scheduler:
    """The state of one `submit_jobs` call. Jobs are identified by their `Ref`, and `stack` closes the executors."""

    def __init__(self, workspace: Workspace, plan: ExperimentPlan, stack: ExitStack) -> None:
        self.workspace = workspace
        self.plan = plan
        named_jobs = plan.name_jobs()
        self.jobs = {job.key.ref: job for job in named_jobs.values()}
        self.names = dict(zip(self.jobs, named_jobs))
        self.dependencies = {
            ref: [dependency.key.ref for dependency in job.get_dependencies()] for ref, job in self.jobs.items()
        }
        self.pending_seconds = {
            ref: job.estimate_seconds(workspace) for ref, job in self.jobs.items() if not workspace.results.has(ref)
        }
        self.states: dict[Ref, State] = {}
        self.failures: dict[Ref, str] = {}
        self.finished_tasks = SimpleQueue[tuple[Ref, State | PrefectFuture[Any]]]()

        self.runner: TaskRunner[Any] | None = None
        self.pool: WorkerPool | None = None
        self.concurrency = 1
        ray = workspace.settings.ray
        has_pending_training = any(self.pending_seconds.values())
        if has_pending_training and ray.address:
            self.runner = stack.enter_context(open_ray_runner(ray, ray.training_gpus))
            self.concurrency = len(self.jobs)
        elif has_pending_training:
            self.concurrency = get_worker_count(workspace, plan)
            if self.concurrency > 1:
                # Prefect's process runner would re-import `__main__`, so each task is a thread that waits for a worker.
                self.runner = stack.enter_context(ThreadPoolTaskRunner(max_workers=self.concurrency))
                self.pool = WorkerPool(self.concurrency)
                stack.callback(self.pool.shutdown)

    def run(self, keep_going: bool) -> JobResults:
        """Keep up to `concurrency` tasks running until every job has finished."""
        if self.plan.kind == "study":
            self._print_estimate()
        graph = TopologicalSorter(self.dependencies)
        graph.prepare()
        ready_refs: list[Ref] = []
        running_count = 0
        while graph.is_active():
            ready_refs = sorted([*ready_refs, *graph.get_ready()], key=self._get_priority)
            while ready_refs and running_count < self.concurrency:
                self._start_task(ready_refs.pop(0))
                running_count += 1
            ref, outcome = self.finished_tasks.get()
            running_count -= 1
            self._record_outcome(ref, outcome, keep_going)
            graph.done(ref)
        states = [self.states[ref] for ref in self.jobs if ref in self.states]
        return JobResults([state.result() for state in states], states, self.failures)

    def _get_priority(self, ref: Ref) -> tuple[int, float]:
        """Sort by stage and then longest first, so that no worker is left alone with a long job at the end."""
        return list(_TASK_NAMES).index(ref.stage), -self.pending_seconds.get(ref, 0)

    def _start_task(self, ref: Ref) -> None:
        """Start the task of `ref`. It runs in this thread if it is cached, trains nothing, or has no task runner."""
        failed_refs = [dependency for dependency in self.dependencies[ref] if dependency in self.failures]
        if failed_refs:
            self.finished_tasks.put((ref, Failed(data=WorkError(self.failures[failed_refs[0]]))))
            return
        job_task = run_job.with_options(name=_TASK_NAMES[ref.stage])
        upstream: list[Any] = [self.states[dependency] for dependency in self.dependencies[ref]]
        upstream = upstream or [opaque(self.plan)]
        parameters = {"workspace": self.workspace, "name": self.names[ref], "job": self.jobs[ref], "pool": None}
        if self.runner and self.pending_seconds.get(ref):
            future = self.runner.submit(job_task, parameters | {"pool": self.pool}, wait_for=upstream)
            future.add_done_callback(lambda future: self.finished_tasks.put((ref, future)))
        else:
            self.finished_tasks.put((ref, job_task(**parameters, wait_for=upstream, return_state=True)))

    def _record_outcome(self, ref: Ref, outcome: State | PrefectFuture[Any], keep_going: bool) -> None:
        """Store the final state of the task of `ref`, or else record or raise its error."""
        result = outcome.result(raise_on_failure=False)
        if isinstance(result, BaseException):
            if not keep_going or isinstance(result, InputError):
                raise result
            self.failures[ref] = str(result) or type(result).__name__
            return
        self.states[ref] = outcome if isinstance(outcome, State) else outcome.state
        if ref in self.pending_seconds:
            finished_count = len(self.states) + len(self.failures)
            description = _describe_result(self.workspace, self.names[ref], self.jobs[ref])
            print_status(f"[{finished_count}/{len(self.jobs)}] {description}")

    def _print_estimate(self) -> None:
        training_refs = [ref for ref in self.jobs if ref.stage in _TRAINING_STAGES]
        pending_count = sum(ref in self.pending_seconds for ref in training_refs)
        seconds = sum(self.pending_seconds.values()) / (self.concurrency if self.pool else 1)
        duration = datetime.timedelta(seconds=round(seconds))
        print_status(
            f"The study has {len(training_refs)} trainings, {pending_count} to do: roughly {duration} on a CPU."
        )
