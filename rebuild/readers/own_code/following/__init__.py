"""An interpreter of Python that computes graph values in place of tensors, and runs none of the code.

Whatever it cannot follow is an `Unknown`, and so is whatever uses one. `run.Run` is the state of one pass
through the code, and `interpreter.Interpreter` joins the other modules, each of which takes it as `run`.
"""
