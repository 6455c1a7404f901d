from scrimp.cli._main import run

run()
