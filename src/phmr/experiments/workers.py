"""A pool of worker processes for jobs. Small networks train faster concurrently than on many threads each.

The thread count changes a training's floating-point rounding. So it is derived from the whole plan, and not from the
jobs that are pending: a resumed run with the same worker count gets the same weights as an uninterrupted one.
"""

import importlib
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import psutil

from phmr.core.errors import WorkError
from phmr.core.processes import exit_with_parent, reduce_garbage_collection
from phmr.core.progress import ProgressBar
from phmr.experiments.jobs import Job
from phmr.experiments.plan import ExperimentPlan
from phmr.features.runtime import Runtime
from phmr.store.results import Ref

_MAX_WORKERS = 8
_WORKER_BASE_BYTES = 2 << 30
_WORKER_GPU_BYTES = 6 << 30
# A question with its scene and tokens. A worker that trains on 200,000 questions holds about 4 GB.
_QUESTION_BYTES = 12_000
# The sum of `Job.estimate_seconds` below which a plan finishes before workers could start.
_MIN_PARALLEL_SECONDS = 40
_WORKER_IDLE_TIMEOUT_SECONDS = 60


def _get_core_count() -> int:
    """Return the number of usable cores, at most `OMP_NUM_THREADS`."""
    from joblib import cpu_count

    thread_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return min(cpu_count(), int(thread_limit or cpu_count()))


def get_worker_count(runtime: Runtime, plan: ExperimentPlan) -> int:
    """Return how many jobs of `plan` run concurrently. With 1, they run in the calling process."""
    settings = plan.settings
    # Pretrained text models use every core themselves, and requests to a server are already concurrent.
    if settings.model.get_text_models() or settings.model.uses_server:
        return 1
    if settings.study.workers:
        return settings.study.workers
    job_seconds = [job.estimate_seconds(runtime) for job in plan.name_jobs().values()]
    if sum(job_seconds) < _MIN_PARALLEL_SECONDS:
        return 1
    # A predictor, its types job and the reasoner that reads them run in sequence, so they need one worker.
    independent_count = len(plan.list_reasoner_jobs()) or len(plan.list_predictor_jobs())
    return max(1, min(_get_core_count(), _MAX_WORKERS, independent_count, _count_workers_in_memory(runtime, plan)))


def _count_workers_in_memory(runtime: Runtime, plan: ExperimentPlan) -> int:
    """Return how many workers fit in the available memory of the host and of the GPU."""
    from phmr.core.devices import get_gpu_memory, resolve_devices

    fold = plan.folds[0]
    feature_sets = fold.load_feature_sets(runtime, plan.modalities).values()
    float16_bytes = sum(2 * features.rows * features.recipe.width for features in feature_sets)
    worker_bytes = _WORKER_BASE_BYTES + float16_bytes + _QUESTION_BYTES * len(fold.load_dataset(runtime).questions)
    count = psutil.virtual_memory().available // worker_bytes
    gpu_bytes = get_gpu_memory(resolve_devices(plan.settings.device)[0])
    return min(count, gpu_bytes // _WORKER_GPU_BYTES) if gpu_bytes else count


class WorkerPool:
    """`worker_count` loky processes, which divide the cores. They start at once, and again after a crash."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self._executor: Any = None
        self._is_shut_down = False
        self._lock = threading.Lock()
        self._submit(os.getpid)  # The first call starts every worker.

    def run_job(self, runtime: Runtime, job: Job) -> Ref:
        """Run `job` in a worker, and wait for its result. This method is thread-safe."""
        return self._submit(_run_in_worker, runtime, job).result()

    def _submit[Result](self, function: Callable[..., Result], *arguments: object) -> Future[Result]:
        from joblib.externals.loky import get_reusable_executor

        # Between two jobs, loky replaces a worker whose memory has grown. No job is lost.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)
        thread_count = max(1, _get_core_count() // self.worker_count)
        with self._lock:
            if self._is_shut_down:
                raise WorkError("the job was cancelled")
            self._executor = get_reusable_executor(
                self.worker_count,
                timeout=_WORKER_IDLE_TIMEOUT_SECONDS,
                initializer=_initialize_worker,
                initargs=(os.getpid(),),
                env={"OMP_NUM_THREADS": str(thread_count)},
            )
            return self._executor.submit(function, *arguments)

    def shutdown(self) -> None:
        """Kill the workers. Running and later calls of `run_job` raise an error."""
        with self._lock:
            self._is_shut_down = True
            if self._executor:
                self._executor.shutdown(kill_workers=True)


@reduce_garbage_collection()
def _initialize_worker(parent_pid: int) -> None:
    ProgressBar.is_in_worker = True
    exit_with_parent(parent_pid)
    importlib.import_module("phmr.experiments.reasoning")  # It imports torch, which takes seconds.


@reduce_garbage_collection()
def _run_in_worker(runtime: Runtime, job: Job) -> Ref:
    return job.run(runtime)
