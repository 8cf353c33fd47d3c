from phmr.experiments.jobs import PredictorJob

from fixtures import wait_until


def test_task_runs_are_named_after_conditions_with_true_edges_and_log_metrics(phmr, text_show, api):
    phmr("run", text_show)
    flow_run_id = api.post("/flow_runs/filter", json={"sort": "START_TIME_DESC", "limit": 1}).json()[0]["id"]

    def get_task_runs():
        task_runs = api.post("/task_runs/filter", json={"flow_runs": {"id": {"any_": [flow_run_id]}}}).json()
        return any(run["name"].startswith("write-report") for run in task_runs) and task_runs

    task_runs = wait_until(get_task_runs)
    names = {run["id"]: run["name"] for run in task_runs}
    upstream_names = {
        run["name"]: {names[edge["id"]] for edges in run["task_inputs"].values() for edge in edges} for run in task_runs
    }
    assert upstream_names["PRM, D+B, no personality"] & {"tokenizer", "predicted types"} == {"tokenizer"}
    assert "predicted types" in upstream_names["PRM, D+B, predicted types"]
    assert "personality predictor: D" in upstream_names["predicted types"]
    assert any(name.startswith("plan-experiment") for name in upstream_names["tokenizer"])

    def find_metrics_log():
        logs = api.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [flow_run_id]}}}).json()
        return next((log["message"] for log in logs if log["message"].startswith("PRM, D+B: ")), None)

    assert "dev accuracy" in wait_until(find_metrics_log)


def test_failed_job_fails_only_its_dependents(phmr, text_show, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("injected failure")

    monkeypatch.setattr(PredictorJob, "compute", raise_error)
    settings = ["--set=study.seeds=1", "--set=study.workers=1", "--set=modalities=dialogue"]
    summary = phmr("study", text_show, "--tables=7", *settings, status=1).json
    assert summary["stages"]["train"] == {"computed": 2, "cached": 0, "failed": 1}
    assert list(summary["failures"].values()) == ["injected failure"] * 3
