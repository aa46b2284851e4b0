def test_ray_gives_the_inline_rows(both_ways, text_campaign):
    inline, on_ray = both_ways(text_campaign(attacks=["whd", "greedy-gradient"]))
    assert len(inline) == 24 and on_ray == inline
