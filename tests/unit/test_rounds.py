"""Who may join the leader's round."""

import asyncio

import pytest

from weightcache.protocol import messages as pb
from weightcache_daemon.keeper.builds.rounds import NODES_DIFFER, LeaderNode, Round, RoundEndedError


def test_a_node_with_other_weights_or_an_unknown_rank_cannot_join():
    async def meet():
        leader, this = LeaderNode(2), Round("ours")
        attending = asyncio.create_task(leader.attend(this))
        await asyncio.sleep(0)
        requests = pb.MeetRequest(node_rank=2, key="ours"), pb.MeetRequest(node_rank=1, key="other")
        unknown, other = [(await leader.meet(each, None)).refusal for each in requests]
        assert ("no rank 2" in unknown, "other weights" in other) == (True, True)
        with pytest.raises(RoundEndedError) as raised:
            await attending
        assert (raised.value.reason, this.started.is_set()) == (NODES_DIFFER, False)

    asyncio.run(meet())
