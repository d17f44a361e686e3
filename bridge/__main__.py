from bridge.cli.main import run

run()
