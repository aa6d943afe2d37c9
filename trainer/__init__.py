"""The code of ampclas. Users import `ampclas`, which names what is public."""
