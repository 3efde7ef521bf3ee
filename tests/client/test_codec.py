"""What the client assumes of hiredis, at each version that the package allows."""

import gc

from headrace.client.resp_codec import Push, Reader


def test_a_pushed_message_leaves_nothing_in_memory():
    reader = Reader()
    before = len(gc.get_objects())
    for _ in range(10_000):
        reader.feed(b">2\r\n+message\r\n+body\r\n")
        assert isinstance(reader.gets(), Push)
    assert len(gc.get_objects()) - before < 1000
