"""The `sweep` command."""

import argparse
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from fl_lightning._base.console import say
from fl_lightning._base.files import absolute
from fl_lightning.cli import import_engine
from fl_lightning.errors import RunError, require, suggestion
from fl_lightning.experiment.settings import SECTIONS
from fl_lightning.runtime.cluster import is_alone_on_its_node, is_follower, launched
from fl_lightning.runtime.forking import warm_up
from fl_lightning.runtime.locks import held
from fl_lightning.study.arguments import Parser, by_axis, whole_number
from fl_lightning.study.arrays import JobSettings, write_arrays
from fl_lightning.study.file import RESERVED_AXES, find_study, read_study
from fl_lightning.study.grid import known_labels, matches
from fl_lightning.study.job_queue import SCRIPTS, queued_runs
from fl_lightning.study.plan import PLAN, Plan, PlannedRun
from fl_lightning.study.planning import is_stored, plan_study
from fl_lightning.study.report_settings import ReportSettings, require_scores
from fl_lightning.study.status import STATES, status_of, statuses
from fl_lightning.study.submission import show_commands, submit
from fl_lightning.study.task import Task, drop_resume_state, set_aside
from fl_lightning.tracking.tables import aligned

PASSED_ON = (*(f"--{section}." for section in SECTIONS), "--slurm.", "--config", "--seed_every")
ACTIONS = {
    "--list": "List the runs, after checking their settings. Needs no data.",
    "--status": "Show which runs are done, running, queued, pending, failed or stale.",
    "--estimate": "Estimate time, memory and disk from short trials.",
    "--prepare": "Check the runs, fetch data and weights, and build the cache. For the login node.",
    "--script": "Prepare, and write the batch scripts without submitting them.",
    "--submit": "Prepare, and submit what is missing as SLURM arrays.",
}


def main(arguments: list[str]) -> None:
    own, overrides, job_options = _split(arguments, list(_parser()._option_string_actions))
    options = parse_options(own)
    plan = plan_for(options, overrides)
    require(not job_options or options.submit or options.script, "--slurm options need --submit")
    Sweep(plan, options).act(job_options)


def parse_options(arguments: list[str]) -> argparse.Namespace:
    return _parser().parse_args(arguments)


def plan_for(options: argparse.Namespace, overrides: list[str]) -> Plan:
    if is_stored(options.study):
        require(
            not overrides and not options.folder,
            f"{options.study} is planned already: to change a setting, give the study's file",
        )
        plan = Plan.load(absolute(options.study))
        sys.path.append(plan.workdir)
    else:
        _require_known_filters(options)
        plan = plan_study(options.study, options.folder, overrides, _starts_workers(options))
        metrics = ReportSettings.of(plan.report, plan.axes).metrics
        require_scores(metrics, [run.config for run in plan.runs])
        for run in plan.runs:
            JobSettings.of(run.slurm)
    return plan


def _require_known_filters(options: argparse.Namespace) -> None:
    """As far as the study's file shows, since planning a large study takes minutes."""
    axes = read_study(find_study(options.study)).root.labels()
    for rule in _filters(options):
        unchecked = {axis: rule.get(axis, []) for axis in RESERVED_AXES}
        known_labels(rule, axes | unchecked, "the filter")


def _filters(options: argparse.Namespace) -> list[dict[str, list[str]]]:
    return [by_axis(terms or [], "a filter") for terms in (options.only, options.retry)]


class Sweep:
    def __init__(self, plan: Plan, options: argparse.Namespace, also_failed: bool = False) -> None:
        self.plan, self.options, self._also_failed = plan, options, also_failed

    def act(self, job_options: dict[str, str]) -> None:
        options = self.options
        if options.index is not None:
            self._run_one(options.index)
            return
        self._refresh()
        if options.list or options.status:
            self._show(self.chosen(), with_status=options.status)
            return
        if _starts_workers(options) and self._starting():
            warm_up()
        starting = self._prepare()
        if options.estimate:
            from fl_lightning.study.estimate import estimate

            estimate([self._task(run) for run in starting], options.jobs)
            return
        if options.drop_resume_state:
            self._drop_resume_state()
        if options.prepare:
            say(f"Data, weights and cache are ready, and the plan is in {self.plan.folder}")
        elif starting and (options.submit or options.script):
            self._submit(job_options)
        else:
            self._run_here(starting)

    def _refresh(self) -> None:
        self.status = statuses(self.plan, queued_runs(self.plan))

    def chosen(self) -> list[tuple[int, PlannedRun]]:
        runs = self.plan.runs
        axes = self.plan.axes | {
            "seed": list(dict.fromkeys(str(run.seed) for run in runs)),
            "id": [run.id for run in runs],
            "index": [str(index) for index in range(len(runs))],
            "status": list(STATES),
        }
        rules = [known_labels(rule, axes, "the filter") for rule in _filters(self.options)]

        def passes(index: int, run: PlannedRun) -> bool:
            labels = run.labels | {"seed": str(run.seed), "id": run.id, "index": str(index)}
            labels["status"] = self.status[run.id].state
            return all(matches(labels, rule) for rule in rules)

        return [(index, run) for index, run in enumerate(runs) if passes(index, run)]

    def _starting(self) -> list[PlannedRun]:
        states = {"pending", "failed"} if self._also_failed else {"pending"}
        if self.options.retry is not None:
            states = {"failed", "pending", "stale", "done"} if self.options.retry else {"failed"}
        runs = {run.id: run for _, run in self.chosen() if self.status[run.id].state in states}
        # Seed by seed, so that an unfinished study can already compare all its methods.
        seeds = list(dict.fromkeys(run.seed for run in self.plan.runs))
        return sorted(runs.values(), key=lambda run: seeds.index(run.seed))

    def _prepare(self) -> list[PlannedRun]:
        """Check the runs against their data, and return those that are to start."""
        import_engine()
        from fl_lightning.study.rehearsal import rehearse

        starting = self._starting()
        rehearse([run for _, run in self.chosen()], starting, self.plan.folder)
        if not self.options.estimate:
            self.plan.save()
        self._refresh()
        return self._starting()

    def _make_room(self, starting: list[PlannedRun]) -> None:
        for run in starting:
            status = self.status[run.id]
            if status.outdated or status.state == "done":
                target = set_aside(self.plan.folder_of(run))
                say(f"{run.title} starts afresh. Its old folder is now {target}")

    def _submit(self, job_options: dict[str, str]) -> None:
        # Two commands at once would each find that nothing is queued.
        with held(self.plan.folder / SCRIPTS / ".lock"):
            self._refresh()
            if not (starting := self._starting()):
                self._summarise(self.chosen())
                return
            arrays = write_arrays(self.plan, starting, job_options, self._task_flags())
            if self.options.script:
                self._make_room(starting)
                show_commands(arrays)
            else:
                submit(arrays, lambda: self._make_room(starting))

    def _run_here(self, starting: list[PlannedRun]) -> None:
        require(
            launched()[0] == 1,
            "several tasks can share one run, but not a sweep: use --submit or --index",
        )
        chosen = self.chosen()
        if starting:
            from fl_lightning.study.pool import run_here

            self._make_room(starting)
            run_here([self._task(run) for run in starting], self.options.jobs)
            self._refresh()
        self._summarise(chosen)
        states = Counter(self.status[run.id].state for _, run in chosen)
        if states["failed"]:
            raise RunError(f"{states['failed']} failed: --status says why, and --retry tries again")
        say(f"Next: fl-lightning report {shlex.quote(str(self.plan.folder))}")

    def _run_one(self, index: int) -> None:
        count = len(self.plan.runs)
        require(index < count, f"--index must be below {count}, the number of runs, not {index}")
        require(
            not (self.options.only or self.options.retry is not None),
            "--index takes no filter: to repeat a run, use --retry index=N",
        )
        run = self.plan.runs[index]
        status = status_of(run, self.plan.folder_of(run))
        require(
            not status.outdated,
            f"{run.title} is stale: {status.detail}. To start it afresh, use --retry id={run.id}",
        )
        if not is_follower():
            say(f"{run.title}{' is done already' * (status.state == 'done')}")
            if not is_stored(self.options.study) and not self._is_saved():
                self.plan.save()
        if status.state != "done":
            if is_alone_on_its_node() and run.config["trainer"]["devices"] != 1:
                warm_up()
            self._task(run).execute()

    def _is_saved(self) -> bool:
        folder = self.plan.folder
        return (folder / PLAN).exists() and Plan.load(folder).fingerprint == self.plan.fingerprint

    def _task(self, run: PlannedRun) -> Task:
        return Task(
            run,
            self.plan.folder_of(run),
            self.plan.workdir,
            stage_cache=self.options.stage_cache,
            drop_resume_state=self.options.drop_resume_state,
        )

    def _task_flags(self) -> list[str]:
        require(not self.options.stage_cache, "for an array, give --slurm.stage_cache=FOLDER")
        return ["--drop_resume_state"] * self.options.drop_resume_state

    def _drop_resume_state(self) -> None:
        done = {run.name for _, run in self.chosen() if self.status[run.id].state == "done"}
        freed = sum(drop_resume_state(self.plan.folder / name) for name in done)
        if done:
            say(f"Dropping the resume state of {len(done)} finished runs freed {decimal(freed)}")

    def _show(self, chosen: list[tuple[int, PlannedRun]], with_status: bool) -> None:
        rows = [["index", "id", *self.plan.axes, "seed", *["status"] * with_status]]
        for index, run in chosen:
            labels = [run.labels.get(axis, "") for axis in self.plan.axes]
            status = self.status[run.id]
            state = ": ".join(filter(None, [status.state, status.detail]))
            rows.append([str(index), run.id, *labels, str(run.seed), *[state] * with_status])
        say(aligned(rows, left=len(rows[0])))
        self._summarise(chosen)

    def _summarise(self, chosen: list[tuple[int, PlannedRun]]) -> None:
        states = Counter(self.status[run.id].state for _, run in chosen)
        counts = ", ".join(f"{states[state]} {state}" for state in STATES if states[state])
        say(f"{len(chosen)} runs in {self.plan.folder}: {counts or 'the filter matches none'}")
        if twins := len(chosen) - len({run.id for _, run in chosen}):
            say(f"{twins} have the same settings as another, and share its folder")
        if states["stale"]:
            say("To run the stale ones afresh, use --retry status=stale")
        names = {run.name for run in self.plan.runs}
        if others := [p for p in self.plan.folder.glob("*/run.json") if p.parent.name not in names]:
            say(f"{len(others)} other run folders there are not part of the study as it is now")


def _starts_workers(options: argparse.Namespace) -> bool:
    actions = [getattr(options, flag.removeprefix("--")) for flag in ACTIONS]
    return options.estimate or not (any(actions) or options.index is not None)


def _parser() -> Parser:
    parser = Parser(
        "sweep",
        "Runs what is missing of a study. Without an action, it runs here, on all devices.",
        "Options of fit, such as --data.source.path=FOLDER, apply to every run, over the study's "
        "own. --slurm.KEY=VALUE does the same for the study's slurm section. A filter is "
        "AXIS=LABEL terms, where seed, id, index and status count as axes.",
    )
    parser.add_argument("study", help="A study's file, name (study/ordinal) or folder.")
    actions = parser.add_mutually_exclusive_group()
    for flag, summary in ACTIONS.items():
        actions.add_argument(flag, action="store_true", help=summary)
    actions.add_argument("--index", type=whole_number, help="Run this one run, in this process.")
    terms: Any = {"action": "extend", "metavar": "FILTER"}
    parser.add_argument("--only", nargs="+", **terms, help="Look at these runs alone.")
    parser.add_argument(
        "--retry",
        nargs="*",
        **terms,
        help="Resume the failed runs, or run those of a filter even if they are done or stale.",
    )
    parser.add_argument("--folder", type=absolute, help="By default runs/<the study's name>.")
    parser.add_argument(
        "--jobs",
        type=whole_number,
        help="Runs at a time. By default one a device, or several small ones a GPU.",
    )
    parser.add_argument(
        "--stage_cache", type=_folder, metavar="FOLDER", help="Copy the cache to this local disk."
    )
    parser.add_argument(
        "--drop_resume_state",
        action="store_true",
        help="Keep only the best checkpoint of finished runs, now and as more finish.",
    )
    return parser


def _folder(text: str) -> Path | None:
    """An unset variable in a batch script leaves this empty."""
    return absolute(text) if text else None


def _split(arguments: list[str], known: list[str]) -> tuple[list[str], list[str], dict[str, str]]:
    """The command's own arguments, the options of `fit`, and those of the slurm section."""
    own, overrides, job_options = [], [], {}
    remaining = iter(arguments)
    for argument in remaining:
        key, equals, value = argument.partition("=")
        if not key.startswith(PASSED_ON) and key != "-c":
            require(
                not key.startswith("--") or key in known,
                f"unknown option {key}{suggestion(key, known)}",
            )
            own.append(argument)
            continue
        if not equals:
            value = next(remaining, "--")
            require(not value.startswith("--"), f"{key} needs a value")
        if key.startswith("--slurm."):
            job_options[key.removeprefix("--slurm.")] = value
        else:
            overrides.append(f"{key}={value}")
    return own, overrides, job_options
