"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import shlex
import subprocess
import warnings
from pathlib import Path
from typing import Any

import click

import rebuild
from rebuild import targets
from rebuild.cli import arguments
from rebuild.cli.arguments import PATH, Command, extract_options, force_option, output_option
from rebuild.cli.progress import progress
from rebuild.cli.simulate import simulate
from rebuild.cli.verify import verify
from rebuild.options import flags, given


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(rebuild.__version__, message="rebuild %(version)s")
@click.pass_context
def cli(context: click.Context) -> None:
    """Rebuild a trained reinforcement-learning policy so that it runs without its library.

    \b
      rebuild extract model.zip     # the checkpoint becomes bundle/
      rebuild c bundle/             # the bundle becomes C and C++, in policy_c/
      rebuild torchscript bundle/   # the bundle becomes policy.torchscript.pt
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cli.command(cls=Command)
@click.argument("checkpoint", type=PATH)
@output_option("bundle")
@extract_options
@force_option
def extract(checkpoint: Path, output: Path, force: bool, **options: Any) -> None:
    """Read a checkpoint into a neutral bundle.

    Nothing in the file is run, and its library need not be installed, unless you pass --trust-code.
    """
    from rebuild.bundle import DESCRIPTOR_FILE, WEIGHTS_FILE, is_bundle
    from rebuild.cli.summary import labelled, summary
    from rebuild.output import IS_WINDOWS

    if is_bundle(checkpoint):
        problem = f"{checkpoint} is a bundle already."
        raise rebuild.CheckpointError(problem, "Export it, for example with `rebuild torchscript`.")
    arguments.protect_inputs([output, output / DESCRIPTOR_FILE, output / WEIGHTS_FILE], checkpoint, options)
    with progress(f"Reading {checkpoint}"):
        policy = rebuild.extract(checkpoint, **given(options))
        policy.save(output, force=force)
    click.echo(summary(policy))
    # Windows' command prompt knows no single quotes, which shlex puts around any backslash.
    quoted = subprocess.list2cmdline([output]) if IS_WINDOWS else shlex.quote(str(output))
    then = f"rebuild c {quoted}, rebuild onnx {quoted} or rebuild torchscript {quoted}"
    click.echo(labelled(("Wrote", [f"{output}/"]), ("Next", [then])))


@cli.command(cls=Command)
@click.argument("path", type=PATH, metavar="CHECKPOINT|BUNDLE")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
@extract_options
def inspect(path: Path, as_json: bool, **options: Any) -> None:
    """Show a policy in full, or list the tensors in a file of bare weights."""
    from rebuild.cli import summary, tensors

    try:
        with progress(f"Reading {path}"):
            policy, _ = arguments.open_policy(path, options)
    except (rebuild.CheckpointError, rebuild.UnsupportedError, rebuild.OptionError) as refusal:
        return tensors.list_instead(path, given(options), as_json, refusal)
    saved = tensors.script_tensors(path)
    if as_json:
        in_file = {"file_tensors": tensors.as_json(saved)} if saved else {}
        click.echo(json.dumps(summary.as_json(policy._bundle) | in_file, indent=2))
    else:
        click.echo(summary.summary(policy))
        summary.print_nodes(policy._bundle.graph)
        if saved:
            tensors.print_tensors(saved, "tensor in the file")


def _add_exporter(format: str, target: targets.Target) -> None:
    @cli.command(format, cls=Command, help=target.help)
    @click.argument("path", type=PATH, metavar="BUNDLE|CHECKPOINT")
    @output_option(target.default_output)
    @extract_options
    @force_option
    def export(path: Path, output: Path, force: bool, **options: Any) -> None:
        from rebuild.cli.summary import brief, labelled, summary

        settings = {name: options.pop(name) for name in target.settings}
        arguments.protect_inputs([output], path, options)
        with progress(f"Reading {path}") as say:
            policy, extracted = arguments.open_policy(path, options)
            say(f"Writing {output}")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are for Python callers, and the remark repeats them.
                remark = targets.export(policy._bundle, output, format, force, **settings)
        # A bundle may be left from an earlier `extract`.
        click.echo(summary(policy) if extracted else labelled(("Read", [f"{path}: {brief(policy)}"])))
        written = f"{output}/" if output.is_dir() else str(output)
        click.echo(labelled(("Wrote", [written, *remark.splitlines()])))

    for name, (help, kind, default) in target.settings.items():
        option = click.Option(
            [flags([name])], default=default, show_default=True, help=help, **arguments.SPELLINGS[kind]
        )
        export.params.append(option)


for _name, _target in targets.TARGETS.items():
    _add_exporter(_name, _target)
cli.add_command(simulate)
cli.add_command(verify)
