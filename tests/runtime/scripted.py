"""An engine whose choices are written beforehand, for testing what is built on engines."""

import numpy as np

from mxtile.native.engine import Limits
from mxtile.runtime.generation.context import Context


class ScriptedEngine:
    """Each call that asks for logits favours the script's next token, or token 5 once the script has run out."""

    def __init__(self, limits, script=(), width=400):
        self.limits, self.script, self.width = limits, iter(script), width
        self.calls = []
        self.closed = False

    def forward(self, tokens, position, outputs=1):
        self.limits.check(self.width, tokens, position, outputs)
        self.calls.append((list(tokens), position, outputs))
        logits = np.zeros((outputs, self.width), np.float32)
        if outputs:
            logits[-1, next(self.script, 5)] = 100
        return logits

    def close(self):
        self.closed = True


def scripted_context(script=(), size=100, batch=4):
    engine = ScriptedEngine(Limits(size, batch), script)
    return Context(engine, engine.limits, "m.gguf"), engine
