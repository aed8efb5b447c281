import torch

from hf_capture.generation.pool import MAX_IDLE_BYTES, MAX_IDLE_CACHES, BufferSpec, CachePool, bucket_for


def specs(batch=1, width=4):
    return (BufferSpec(batch, 2, width, torch.float32, torch.device("cpu")),) * 2


def test_buckets_fit_and_waste_little():
    for length in range(1, 20000, 7):
        assert length <= bucket_for(length) <= max(length + 127, length * 1.25)


def test_buffers_are_reused_but_never_lent_twice():
    pool = CachePool()
    first = pool.take(specs(), 10)
    pool.give_back(first)
    assert pool.take(specs(), 100) is first
    assert pool.take(specs(), 100) is not first


def test_a_small_call_after_a_large_one_gets_a_small_cache():
    pool = CachePool()
    pool.give_back(pool.take(specs(), 5000))
    assert pool.take(specs(), 10).capacity == 128


def test_the_oldest_idle_caches_are_dropped():
    pool = CachePool()
    lent = [pool.take(specs(batch), 10) for batch in range(1, MAX_IDLE_CACHES + 2)]
    for buffers in lent:
        pool.give_back(buffers)
    assert pool.take(specs(1), 10) is not lent[0]
    assert pool.take(specs(2), 10) is lent[1]


def test_a_huge_cache_is_kept_only_until_the_next_call_ends():
    pool = CachePool()
    huge_specs = specs(width=MAX_IDLE_BYTES // 1024)
    huge = pool.take(huge_specs, 10)
    pool.give_back(huge)
    assert pool.take(huge_specs, 10) is huge
    pool.give_back(huge)
    pool.give_back(pool.take(specs(), 10))
    assert pool.take(huge_specs, 10) is not huge
