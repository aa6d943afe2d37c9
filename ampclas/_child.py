"""The main module of ranks, sweep jobs and spawned loader workers.

Running it imports `ampclas` first, so that a user's own `trainer.py` cannot hide our package.
"""

if __name__ == "__main__":  # A loader worker runs this file under another name, and has no job to read.
    from trainer.commands.job import main

    main()
