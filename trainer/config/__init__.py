"""The typed config. Nothing here imports torch, so a mistake is reported before any work starts."""
