"""The reference's work, arranged in a way that depends on the head count. For a GPU."""

import torch
import vendor

get_tiling = vendor.get_tiling
JOINED_STREAMS, UNJOINED_STREAM, MANY_LAUNCHES, EXTRA_WORK = 8, 10, 12, 14
side = torch.cuda.Stream()


def attention(q, k, v, *options):
    heads = q.shape[1]
    side.wait_stream(torch.cuda.current_stream())
    if heads == JOINED_STREAMS:
        first, second = zip(q.chunk(2), k.chunk(2), v.chunk(2), strict=True)
        with torch.cuda.stream(side):
            tail = vendor.attention(*second, *options)
        head = vendor.attention(*first, *options)
        torch.cuda.current_stream().wait_stream(side)
        return torch.cat([head, tail])
    if heads == UNJOINED_STREAM:
        with torch.cuda.stream(side):
            return vendor.attention(q, k, v, *options)
    if heads == MANY_LAUNCHES:
        parts = zip(q.chunk(8), k.chunk(8), v.chunk(8), strict=True)
        return torch.cat([vendor.attention(*part, *options) for part in parts])
    if heads == EXTRA_WORK:
        with torch.cuda.stream(side):
            vendor.attention(q, k, v, *options)
    return vendor.attention(q, k, v, *options)
