"""Bounds a template's loops. Several public templates scan all messages for each message."""

import time
from collections.abc import Callable
from math import inf

from jinja2 import TemplateError, nodes

from kvrelay.core.process.cancellation import stop_if_cancelled

CPU_SECONDS = 5.0
_LOOK_EVERY_S = 0.005  # Reading a thread's CPU time is a system call, which most requests thus never make.
CHECK = "_kvrelay_check_time"
TimeCheck = Callable[[], None]  # Raises once the request has used up its time, or is cancelled.


def bound_loops(node: nodes.Node, *, in_loop: bool = False) -> None:
    """Changes the tree. Rendering it then needs a `time_check` under the name `CHECK`."""
    for child in list(node.iter_child_nodes()):
        bound_loops(child, in_loop=in_loop or isinstance(node, nodes.For))
    if isinstance(node, nodes.For):
        _break_when_idle(node)
        if not in_loop or node.find(nodes.For):  # Not the innermost of several, where most passes are.
            check = nodes.Call(nodes.Name(CHECK, "load"), [], [], None, None)
            node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))


def time_check() -> TimeCheck:
    """For one request, on this thread."""
    look_at, deadline = time.monotonic() + _LOOK_EVERY_S, inf

    def check() -> None:
        nonlocal look_at, deadline
        stop_if_cancelled()
        if (now := time.monotonic()) < look_at:
            return
        look_at, used = now + _LOOK_EVERY_S, time.thread_time()
        if used > (deadline := min(deadline, used + CPU_SECONDS)):
            raise TemplateError(f"it takes over {CPU_SECONDS:g} s of CPU. Send fewer messages.")

    return check


def _break_when_idle(loop: nodes.For) -> None:
    """Plain Jinja has no `break`, so templates set a flag and run on. A pass that only reads the flag changes
    nothing, so every later pass would do the same.
    """
    if len(loop.body) != 1 or not isinstance(branch := loop.body[0], nodes.If) or loop.else_ or loop.recursive:
        return
    flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
    if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
        return
    targets = [loop.target, *loop.target.find_all(nodes.Name)]
    if flag.node.name in ("loop", *(target.name for target in targets if isinstance(target, nodes.Name))):
        return
    if not branch.body:
        branch.body = [nodes.Break(lineno=branch.lineno)]
    elif not branch.elif_ and not branch.else_:
        branch.else_ = [nodes.Break(lineno=branch.lineno)]
