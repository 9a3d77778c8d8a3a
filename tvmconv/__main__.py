from tvmconv.cli import app

app(prog_name="tvmconv")
