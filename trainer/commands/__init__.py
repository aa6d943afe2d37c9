"""One module per tool: config in, objects built, work started.

Each has `main(values)`, and checks its config before it imports torch.
"""
