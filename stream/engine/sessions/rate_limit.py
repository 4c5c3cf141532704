"""A token bucket that limits each user's share of the updates to shared models."""

from ....models.core.dtypes import Record
from ....models.core.jit import inline

BURST_TOKENS = 1000
FAIR_SHARES = 20
_MAX_REFILL_TOKENS_PER_EVENT = 4.0


@inline
def consume_token(user: Record, totals: Record) -> bool:
    """Take a token from the bucket of `user`. Return False if it is empty.

    Other users' events, counted in `totals`, refill the bucket, because event timestamps can't be trusted. The
    sustained rate is `FAIR_SHARES` times the average user's share of the traffic, and at most 80% of the traffic.
    """
    other_event_count = max(totals.arrival_count - user.last_partition_arrival - 1, 0)
    user.last_partition_arrival = totals.arrival_count
    tokens_per_event = min(FAIR_SHARES / max(totals.user_count, 1), _MAX_REFILL_TOKENS_PER_EVENT)
    user.tokens_used = max(user.tokens_used - other_event_count * tokens_per_event, 0.0)
    if user.tokens_used >= BURST_TOKENS:
        return False
    if totals.user_count > 1:  # A partition's only user can't affect anyone else.
        user.tokens_used += 1
    return True
