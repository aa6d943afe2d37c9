"""The code of ampclas. Users import `ampclas`, which names what is public.

torch is not imported here, so that the command line can report a mistake before it has loaded.
"""

from trainer.compat import moved

moved.install()
