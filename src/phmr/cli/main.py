"""The entry point. Exit status: 0 on success, 1 on a failure, 2 on invalid input or usage, 130 on an interrupt."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

from cyclopts import App, CycloptsError, Parameter

from phmr.cli import datasets, features, models, running
from phmr.cli.output import Output
from phmr.core.control_characters import mask_control_characters
from phmr.core.errors import Incomplete, InputError, WorkError
from phmr.core.option_names import use_command_line_names
from phmr.core.processes import reduce_garbage_collection

app = App(
    name="phmr",
    help="Predict what a person does in a masked span of a video, from its context and their personality.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
app.command(running.run_demo, name="demo")
app.command(datasets.import_app)
app.command(datasets.check_dataset, name="check")
app.command(running.extract_features, name="extract")
app.command(running.run_pipeline, name="run")
app.command(running.run_study, name="study")
app.command(models.predict_answers, name="predict")
app.command(models.predict_personality, name="personality")
app.command(features.features_app)
app.command(models.models_app)
app.command(running.retrain_model, name="retrain")
app.command(running.schedule_retraining, name="schedule")


@reduce_garbage_collection()
@use_command_line_names()
def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`), and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    Output.stream = sys.stdout
    Output.as_json = "--json" in arguments
    try:
        command, bound_arguments, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        # With --json, stdout holds the JSON object alone, so anything that a library prints goes to stderr.
        with redirect_stdout(sys.stderr if Output.as_json else sys.stdout):
            return command(*bound_arguments.args, **bound_arguments.kwargs) or 0
    except CycloptsError as error:
        return Output.print_error(2, f"{error}\nSee `phmr --help`.")
    except InputError as error:
        return Output.print_error(2, str(error), {"problems": [asdict(problem) for problem in error.problems]})
    except Incomplete as error:
        running.print_summary(error.summary)
        print(mask_control_characters(f"phmr: {error}"), file=sys.stderr)
        return 1
    except WorkError as error:
        return Output.print_error(1, str(error))
    except BrokenPipeError:
        return 1
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        return Output.print_error(1, f"{path_prefix}{error.strerror or error}. Completed results are saved.")
    except KeyboardInterrupt:
        return Output.print_error(130, "interrupted; run the same command to resume")
