def test_ray_gives_the_inline_rows(both_ways, stego):
    inline, on_ray = both_ways(stego())
    assert len(inline) >= 80 and on_ray == inline
