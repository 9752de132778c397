"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import rebuild
from rebuild.cli.arguments import (
    PATH,
    extract_options,
    force_option,
    given,
    open_policy,
    output_option,
    protect_inputs,
)
from rebuild.cli.progress import progress
from rebuild.cli.verify import verify


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(rebuild.__version__, message="rebuild %(version)s")
@click.pass_context
def cli(context: click.Context) -> None:
    """Rebuild a trained reinforcement-learning policy so that it runs without its library.

    \b
      rebuild extract model.zip     # the checkpoint becomes bundle/
      rebuild torchscript bundle/   # the bundle becomes policy.torchscript.pt
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cli.command()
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

    if is_bundle(checkpoint):
        problem = f"{checkpoint} is a bundle already."
        raise rebuild.CheckpointError(problem, "Export it, for example with `rebuild torchscript`.")
    protect_inputs([output, output / DESCRIPTOR_FILE, output / WEIGHTS_FILE], checkpoint, options)
    with progress(f"Reading {checkpoint}"):
        policy = rebuild.extract(checkpoint, **given(options))
        policy.save(output, force=force)
    click.echo(summary(policy._bundle))
    then = [f"rebuild torchscript {shlex.quote(str(output))}", "or c, onnx, pt2 or pytorch in its place"]
    click.echo(labelled(("Wrote", [f"{output}/"]), ("Next", then)))


@cli.command()
@click.argument("source", type=PATH, metavar="CHECKPOINT|BUNDLE")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
@extract_options
def inspect(source: Path, as_json: bool, **options: Any) -> None:
    """Show a policy in full, or list the tensors in a file of bare weights."""
    from rebuild.cli import summary

    try:
        with progress(f"Reading {source}"):
            policy, _ = open_policy(source, options)
    except (rebuild.CheckpointError, rebuild.UnsupportedError) as refusal:
        from rebuild.cli import tensors

        return tensors.list_instead(source, given(options), as_json, refusal)
    if as_json:
        click.echo(json.dumps(summary.as_json(policy._bundle), indent=2))
    else:
        click.echo(summary.summary(policy._bundle))
        summary.print_nodes(policy._bundle.graph)


def _exporter(default_output: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command with the arguments that every exporter takes."""

    def decorate(function: Callable[..., None]) -> click.Command:
        function = output_option(default_output)(extract_options(force_option(function)))
        return cli.command()(click.argument("source", type=PATH, metavar="BUNDLE|CHECKPOINT")(function))

    return decorate


def _export(
    format: str, settings: dict[str, Any], source: Path, output: Path, force: bool, **options: Any
) -> None:
    from rebuild import writers
    from rebuild.cli.summary import labelled, summary

    protect_inputs([output], source, options)
    with progress(f"Reading {source}") as say:
        policy, extracted = open_policy(source, options)
        say(f"Writing {output}")
        remark = writers.export(policy._bundle, output, format, force, **settings)
    if extracted:
        click.echo(summary(policy._bundle))
    click.echo(labelled(("Wrote", [f"{output}{'/' * output.is_dir()}", *(remark or "").splitlines()])))


@_exporter("policy.torchscript.pt")
def torchscript(**arguments: Any) -> None:
    """Write a TorchScript file, which needs only libtorch."""
    _export("torchscript", {}, **arguments)


@_exporter("policy_torch")
def pytorch(**arguments: Any) -> None:
    """Write a readable policy.py, which needs only torch and safetensors."""
    _export("pytorch", {}, **arguments)


@_exporter("policy.pt2")
def pt2(**arguments: Any) -> None:
    """Write a torch.export program with a dynamic batch."""
    _export("pt2", {}, **arguments)


@_exporter("policy.onnx")
@click.option(
    "--opset", type=int, default=15, show_default=True, help="From 9, which suits Unity's Barracuda."
)
def onnx(opset: int, **arguments: Any) -> None:
    """Write an ONNX model with a dynamic batch."""
    _export("onnx", {"opset": opset}, **arguments)


@_exporter("policy_c")
@click.option("--name", default="policy", show_default=True, help="Starts every file name and C identifier.")
def c(name: str, **arguments: Any) -> None:
    """Write dependency-free C99, with a C++ header."""
    _export("c", {"name": name}, **arguments)


cli.add_command(verify)
