from rebuild.cli import run

raise SystemExit(run())
