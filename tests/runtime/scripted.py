"""An engine whose choices are written beforehand, for testing what is built on engines."""

import numpy as np

from mxtile.native.engine import NO_STATE, Limits
from mxtile.native.sequences import Sequences
from mxtile.runtime.generation.context import Context
from tests.native.programs import ending_in, given


class ScriptedEngine:
    """Each call that asks for logits favours the script's next token, or token 5 once the script has run out."""

    def __init__(self, limits, script=(), width=400):
        self.limits, self.script, self.width = limits, iter(script), width
        self.calls = []
        self.closed = False

    def allocate(self, ops, pages, slots):
        return NO_STATE

    def run(self, program, spans, state, inputs):
        ((tokens, position, outputs, *_),) = spans
        self.calls.append((list(tokens), position, outputs))
        logits = np.zeros((outputs, self.width), np.float32)
        if outputs:
            logits[-1, next(self.script, 5)] = 100
        return {program.logits: logits}

    def close(self):
        self.closed = True


def scripted_context(script=(), size=100, batch=4):
    engine = ScriptedEngine(Limits(size, batch), script)
    return Context(Sequences(engine, ending_in(*given(np.zeros((engine.width, 1))))), "m.gguf"), engine
