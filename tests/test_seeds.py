from fulmen.seeds import Stream, derive_seed


def test_no_two_streams_coincide_within_a_run_or_between_seeds():
    seeds = [derive_seed(seed, stream, index) for seed in range(40) for stream in Stream for index in range(100)]
    assert len(set(seeds)) == len(seeds)
    assert min(seeds) >= 0 and max(seeds) < 2**31


def test_the_high_bits_of_a_seed_change_the_derived_seed():
    assert len({derive_seed(seed, Stream.ENV) for seed in (1, 1 + 2**15, 1 + 2**40)}) == 3
