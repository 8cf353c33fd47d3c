# For a team with its own Prefect server. Each worker needs phmr installed, and sees the paths below.
#
#   prefect worker start --pool phmr --type process
#   PHMR_DATASET=/data/show PHMR_WORKSPACE=/data/phmr prefect deploy --all
name: phmr
pull: []

definitions:
  work_pool: &work_pool
    name: phmr
  parameters: &parameters
    dataset: "{{ $PHMR_DATASET }}"
    workspace: "{{ $PHMR_WORKSPACE }}"

deployments:
  - name: run
    entrypoint: phmr.flows.end_to_end.run_flow
    parameters: *parameters
    work_pool: *work_pool

  - name: extract
    entrypoint: phmr.flows.extraction.extract_flow
    parameters:
      sources: ["{{ $PHMR_DATASET }}"]
      workspace: "{{ $PHMR_WORKSPACE }}"
    work_pool: *work_pool

  - name: study
    entrypoint: phmr.flows.experiments.study_flow
    parameters: *parameters
    work_pool: *work_pool

  - name: retrain
    entrypoint: phmr.flows.retraining.retrain_flow
    parameters: *parameters
    work_pool: *work_pool
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    schedules:
      - cron: "0 6 * * 1"
        timezone: UTC
