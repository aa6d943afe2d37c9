"""`amp.on_overflow=heal`: finds the operator that overflows, moves it to fp32, and goes on training."""
