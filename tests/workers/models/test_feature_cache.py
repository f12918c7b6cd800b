import torch

from workers.models.feature_cache import FeatureCache


def misses(cache, step, keys):
    computed = []
    cache.enter_step(step)
    for key in keys:
        (features,) = cache.fetch(key, lambda key=key: computed.append(key) or [torch.full((25,), float(ord(key)))])
        assert features[0] == ord(key)
        assert cache.used_bytes <= cache.capacity_bytes
    return "".join(computed)


def test_a_step_that_outgrows_the_cache_still_hits_on_what_fits():
    assert misses(FeatureCache(capacity_bytes=300), 1, "abcd" * 3) == "abcddd"


def test_a_new_step_evicts_the_least_recently_used():
    cache = FeatureCache(capacity_bytes=300)
    assert misses(cache, 1, "abca") == "abc"
    assert misses(cache, 2, "dacb") == "db"
