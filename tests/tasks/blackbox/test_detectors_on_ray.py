def test_detectors_and_surrogates_give_the_same_rows_on_hosts(both_ways, campaign, victim):
    detector = victim("build = lambda: nn.Sequential(plain(), nn.Linear(4, 1))")
    defenses = [["feature-squeezing", {"name": "detector", "model": detector, "false_alarms": 0.2}]]
    attacks = ["square", {"name": "pgd", "surrogate": campaign()["victims"][0]}]
    data, threat = {**campaign()["data"], "limit": 24}, {"eps": 0.08, "budget": 30}
    inline, hosted = both_ways(campaign(data=data, threat=threat, attacks=attacks, defenses=defenses))
    assert inline == hosted and {row["clean_rejected"] for row in inline} == {False, True}
