"""`shmtensor-ctl`: look at a daemon and manage it.

The program is an ordinary client of the daemon. A command goes through three steps:

1. Typer parses the command line. Each command is a function, whose docstring is its help. The
   options before the command's name become an `arguments.Daemon`, which is an address and a
   timeout. Nothing has connected yet.
2. The command asks that object for a client, and makes its calls.
3. It prints the result: as JSON with `--json`, and otherwise for people.

Where things are:

    cli.py           the list of commands, the short ones, and `main`
    checkpoints.py   load, export and inspect (whose parts are in inspection/)
    rollouts.py      wait, clone and rollback
    lifecycle.py     shutdown and restart (serving_process.py finds whom to signal)
    running.py       run, which puts startup/ on the program's PYTHONPATH
    doctor.py        the checks of `doctor` (logind.py and stragglers.py serve two of them)
    top.py           the live view (usage.py and weights.py gather its figures)
    idle_entries.py  what `prune` deletes
    arguments.py     the arguments and options that several commands take
    reports.py       what to show of entries, holders and totals
    tables.py        how a table is laid out
    output.py        JSON, times, and writing to a terminal or a pipe

The rules that every command keeps:

- Looking changes nothing. Only `load` starts a daemon as `shmtensor.connect()` would. The other
  commands for entries start one only to reach entries on disk.
- A command fails by raising a `ShmTensorError`. `cli.main` prints it as one line on stderr, and
  exits with status 1. Wrong usage raises `typer.BadParameter`, which gives status 2.
- Names, labels and metadata come from other processes and from files. They pass through
  `printable`, and are never read as Rich markup, so they cannot control the terminal.
- Start-up imports neither NumPy nor torch. A command that needs one imports it in its own body.
"""
