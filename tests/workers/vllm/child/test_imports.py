"""vLLM's environment has none of our dependencies, apart from those that it shares with us and llguidance."""

import subprocess
import sys

from tests.support.paths import ROOT

# Imports the whole child with vLLM mocked, and follows a grammar, since some imports may be made late.
PROGRAM = """
import importlib, importlib.machinery, pkgutil, sys
from unittest.mock import MagicMock

PRESENT = {"kvrelay", "llguidance", "msgspec", "numpy", "PIL", "zmq", *sys.stdlib_module_names}
MOCKED = {"vllm", "torch", "uvloop"}

class Environment:
    def find_spec(self, name, path, target=None):
        if (package := name.partition(".")[0]) in MOCKED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if package not in PRESENT:
            raise ModuleNotFoundError(f"vLLM's environment may lack {name}")

    def create_module(self, spec):
        bases = {name: type(name, (), {}) for name in ("Scheduler", "AsyncScheduler")}
        return MagicMock(__path__=[], __spec__=spec, NixlWrapper=MagicMock(__module__=spec.name), **bases)

    def exec_module(self, module):
        pass

sys.meta_path.insert(0, Environment())
from kvrelay.workers.vllm import child
for module in pkgutil.iter_modules(child.__path__, child.__name__ + "."):
    importlib.import_module(module.name)

from kvrelay.workers.vllm.child.scheduler import Constraint, MatcherFactory, Sequence, wire
request = wire.Request("r", [], wire.SamplingParams(9, grammar='start: /[ab]{2}/'), [97])
matcher = MatcherFactory(lambda: [bytes([it]) for it in range(256)], 256).submit(Sequence(request, b"", 0)).result()
constraint = Constraint(request, matcher)
print(constraint.accept_tokens("r", [98]), constraint.judge(1)[1].reason)
"""


def test_the_child_needs_none_of_our_other_dependencies():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    assert ended.stdout == "True stop\n", ended.stderr
