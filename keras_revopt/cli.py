"""The `keras-revopt` command. Each action imports what it needs, so that all start quickly."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import keras_revopt as kr

_METHODS = "default, sobol, random, or MODULE:NAME for your own"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    args = _parser().parse_args(argv)
    try:
        status = args.action(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (ImportError, OSError, ValueError, TypeError) as error:
        if args.traceback:
            raise
        sys.stderr.write(f"keras-revopt: {_printable(' '.join(str(error).splitlines()))}\n")
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("keras-revopt", description="See studies; run benchmarks.")
    parser.add_argument("--version", action="version", version=kr.__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, action: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=action)
        return added

    trials = command("trials", _trials, "list a study's trials")
    best = command("best", _best, "show the best trial, or the Pareto front")
    report = command("report", _report, "write a study's report as one HTML page")
    for reader in (trials, best, report):
        reader.add_argument("directory", help="a study's, or a tuner's project; it may be running")
    trials.add_argument("--top", type=_count, metavar="N", help="only the N best, best first")
    for lister in (trials, best):
        lister.add_argument("--json", action="store_true", help="a line of JSON for each trial")
    report.add_argument("-o", "--output", default="report.html", help="default: %(default)s")
    report.add_argument("--no-model", action="store_true", help="only the observations; quicker")

    command("problems", _problems, "list the benchmark problems")
    run = command("benchmark", _benchmark, "compare search methods over many seeds")
    run.add_argument("problems", nargs="+", help="names from `problems`, or MODULE:NAME")
    run.add_argument("--methods", nargs="+", default=["default", "random"], help=_METHODS)
    run.add_argument("--seeds", type=_count, default=10, help="default: %(default)s")
    run.add_argument("--trials", type=_count, help="default: each problem's own budget")
    run.add_argument("--batch-size", type=_count, default=1, help="trials asked for together")
    run.add_argument("--results", metavar="FILE", help="save each run here, and resume from it")
    compare = command("compare", _compare, "tabulate saved benchmark results")
    compare.add_argument("files", nargs="+")
    for tabulator in (run, compare):
        tabulator.add_argument("--plot", metavar="FILE.html", help="also plot the regret")
        tabulator.add_argument("--against", choices=["trials", "seconds"], default="trials")
    check = command("check-device", _check_device, "check an accelerator against the CPU")
    check.add_argument(
        "device", nargs="?", help="such as GPU:0; default: the one TensorFlow offers"
    )
    for slow in (report, run):
        slow.add_argument("-q", "--quiet", action="store_true", help="hide the progress bar")
    return parser


def _check_device(args: argparse.Namespace) -> int:
    from keras_revopt.benchmarks.device import check_device, default_device

    device, failures = args.device or default_device(), 0
    sys.stdout.write(f"Checking {device}\n")
    for check in check_device(device):
        sys.stdout.write(f"{check}\n")
        failures += not check.passed
    return min(failures, 1)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _trials(args: argparse.Namespace) -> None:
    history = kr.Study.load(args.directory, read_only=True).history()
    _list(history, history.ranking(args.top) if args.top else history.trials, args.json)


def _best(args: argparse.Namespace) -> None:
    from keras_revopt.analysis import listing, style
    from keras_revopt.analysis.view import View

    view = View(kr.Study.load(args.directory, read_only=True))
    history, several = view.history, len(view.objectives) > 1
    best = history.pareto_front() if several else list(filter(None, [listing.best(view)]))
    if not best:
        raise ValueError(f"There is no best trial. {listing.why_no_best(history)}")
    if several or args.json:
        _list(history, best, args.json)
        return
    _write(_printable(f"Trial {best[0].number}: {listing.result(best[0])}"))
    _columns([["", name, style.show(value)] for name, value in best[0].parameters.items()])


def _list(history: Any, trials: Sequence[Any], as_json: bool) -> None:
    from keras_revopt.analysis import listing, style

    if as_json:
        for trial in trials:
            # JSON has no NaN or infinity, so they become null.
            _write(json.dumps(json.loads(json.dumps(asdict(trial)), parse_constant=lambda _: None)))
        return
    header, rows = listing.rows(history)
    chosen = [rows[trial.number] for trial in trials]
    _write(_printable(listing.overview(history)))
    _columns([header, *([style.show(v) if v is not None else "-" for v in row] for row in chosen)])


def _report(args: argparse.Namespace) -> None:
    _quieten_tensorflow()
    study = kr.Study.load(args.directory, read_only=True)
    path = kr.report(study, args.output, verbose=int(not args.quiet), model=not args.no_model)
    _write(f"Wrote {path}")


def _problems(args: argparse.Namespace) -> None:
    rows = [
        [p.name, str(len(p.parameters)), str(p.trials), ", ".join([*p.objectives, *p.constraints])]
        for p in kr.benchmarks.PROBLEMS.values()
    ]
    _columns([["problem", "parameters", "trials", "goals"], *rows])


def _benchmark(args: argparse.Namespace) -> None:
    from keras_revopt.benchmarks.catalogue import find

    _quieten_tensorflow(runs_users_code=":" in "".join(args.problems + args.methods))
    problems = [find(_imported(name) if ":" in name else name) for name in args.problems]
    problems = [replace(problem, trials=args.trials or problem.trials) for problem in problems]
    methods = {name: _method(name) for name in args.methods}
    options = {"batch_size": args.batch_size, "verbose": int(not args.quiet)}
    _tabulate(
        args, lambda: kr.benchmarks.run(problems, methods, args.seeds, args.results, **options)
    )


def _compare(args: argparse.Namespace) -> None:
    _tabulate(args, lambda: kr.benchmarks.load(*args.files))


def _tabulate(args: argparse.Namespace, get_runs: Any) -> None:
    from keras_revopt.analysis import output, style

    with ExitStack() as stack:
        if args.plot:  # Whatever would stop the plot should stop the command before the runs.
            style.plotly()
            _, page = stack.enter_context(output.replacing(args.plot))
        runs = get_runs()
        for line in kr.benchmarks.table(runs).split("\n"):
            _write(_printable(line))
        if args.plot:
            page.write(kr.benchmarks.plot(runs, args.against).to_html())


def _quieten_tensorflow(runs_users_code: bool = False) -> None:
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        if not runs_users_code:  # oneDNN announces itself at any level, and skips float64 anyway
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def _method(name: str) -> Any:
    if ":" in name:
        return _imported(name)
    built_in = {"default": None, "sobol": kr.strategies.Sobol(), "random": kr.strategies.Random()}
    if name not in built_in:
        raise ValueError(f"Unknown method {name!r}. Choose {_METHODS}.")
    return built_in[name]


def _imported(reference: str) -> Any:
    """The object that "module:name" names; the module may be in the working directory."""
    module, _, name = reference.partition(":")
    sys.path.append(os.getcwd())
    loaded = importlib.import_module(module.removesuffix(".py"))
    if not hasattr(loaded, name):
        raise ValueError(f"{module} defines no {name!r}. Name one of its objects as MODULE:NAME.")
    return getattr(loaded, name)


def _columns(rows: list[list[str]]) -> None:
    rows = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _write("  ".join(map(str.ljust, row, widths)).rstrip())


def _printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _write(line: str) -> None:
    sys.stdout.write(f"{line}\n")
