"""The one verdict on the cluster. /health, /status, the metrics, the page and `kvrelay status` all show this one."""

from dataclasses import dataclass

from kvrelay.core.process import background
from kvrelay.core.protocol.membership import FrontendMember, Member, State
from kvrelay.frontend.monitoring.frontend_counts import Census
from kvrelay.frontend.monitoring.reply_models import Verdict
from kvrelay.frontend.monitoring.reports.cluster_view import worker_state
from kvrelay.frontend.preprocessing.versions import LOADING, Versions
from kvrelay.router.worker_sets import Routers

_NUM_NAMED = 8


@dataclass(frozen=True, slots=True)
class Health:
    verdict: Verdict
    problem: str | None = None  # Why readiness fails. /health needs no key, so this quotes no member's problem.
    outage: str | None = None  # Which members should serve, and do not.


def check_health(versions: Versions, census: Census | None = None) -> Health:
    """A census can only turn `ready` into `degraded`, so a probe need not wait to hear from the other frontends."""
    routers, membership = versions.routers, versions.routers.membership
    if membership.closing or routers.closed:
        return Health("draining", "The server is shutting down.")
    if background.failure.done():
        return Health("unfit", f"This frontend is about to restart: {background.failure.result()}.")
    if membership.versions[0].limits is None:
        return Health("loading", LOADING)
    outage = _outage(routers, versions.current.config.frontends)
    if not any(pool for it in versions.backends for pool in it.dispatcher.fleet.open.values()):
        return Health("no_worker", "No worker is ready.", outage)
    if membership.unfit:
        return Health("unfit", membership.unfit, outage)
    is_degraded = outage or membership.warning or (census and (census.silent or census.refused_files))
    return Health("degraded" if is_degraded else "ready", None, outage)


def _outage(routers: Routers, num_frontends: int) -> str | None:
    """A worker that joins or leaves in a resize, or changes its role, is no outage."""
    frontends = routers.membership.frontends
    states: list[tuple[Member | FrontendMember, State]] = [
        *((it.member, worker_state(it)) for it in routers.workers),
        *((it, it.state) for it in frontends),
    ]
    groups = {
        "Lost": [it.id for it, state in states if state == "lost"],
        "Restarting": [it.id for it, _ in states if it.state == "starting" and (it.restarts or it.problem)],
        "Not heard from": [it.id for it, state in states if state == "starting" and it.state == "ready"],
    }
    sentences = [f"{title}: {_listed(names)}." for title, names in groups.items() if names]
    if (present := len({it.id for it in frontends})) < num_frontends:  # A dead one of Ray Serve's is just removed.
        sentences.append(f"Frontends running: {present} of {num_frontends}.")
    return " ".join(sentences) or None


def _listed(names: list[str]) -> str:
    more = len(names) - _NUM_NAMED
    return ", ".join(names[:_NUM_NAMED]) + (f" and {more} more" if more > 0 else "")
