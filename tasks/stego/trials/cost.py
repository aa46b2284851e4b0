"""What a detector costs, apart from its features and its per-image classifier."""

from typing import cast

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from quintain.core import metrics
from quintain.core.steps import Context, Output, Step
from quintain.core.summary import Metric, Summary
from quintain.tasks.nn.fitting import clock_for
from quintain.tasks.stego.networks import BagDetector
from quintain.tasks.stego.trials.steps import TrialSetup

_TIMED_TRIALS = 10


class Cost(Step, name="stego.cost"):
    """FLOPs are those of a network's matrix products, for one user."""

    setup: TrialSetup

    def run(self, context: Context) -> Output:
        deployed, sampler = self.setup.deployed, self.setup.sampler
        vectors, sources = self.setup.vectors(context)[0], self.setup.sources(context)
        counts = {}
        if deployed.model:
            # A network of its own, since the counter does not know the packed layers of a loaded one.
            network = cast(BagDetector, deployed.detector).build(vectors.shape[1]).eval()
            counts["parameters"] = sum(each.numel() for each in network.parameters())
            with FlopCounterMode(display=False) as counter, torch.no_grad():
                network(torch.from_numpy(vectors[sampler.draw(0, sources).bags[:1]]))
            counts["flops_per_user"] = counter.get_total_flops()
        clock, times = clock_for(context.device), []
        for number in range(1 + _TIMED_TRIALS):
            context.progress(number / (1 + _TIMED_TRIALS))
            bags, start = sampler.draw(number, sources).bags, clock()
            deployed.scores(deployed.profiles(context, vectors, bags), np.random.default_rng(0))
            times.append(1000 * (clock() - start))
        found = [Metric(metric=name, value=count, low=None, high=None, n=1) for name, count in counts.items()]
        found.append(metrics.median("milliseconds_per_trial", times[1:], (0, max(times)), "lower"))
        return {"cost": Summary(metrics=tuple(found)).model_dump_json().encode()}
