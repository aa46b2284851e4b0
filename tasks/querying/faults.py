"""Finding the rows of a batch that make a model crash."""

from collections.abc import Callable

from quintain.core.errors import blames_sample

NOT_FINITE = "the model's output is not finite"


def bisect_faults[T](
    answer: Callable[[slice], T], blank: T, stop: int, start: int = 0
) -> tuple[list[T], dict[int, str]]:
    """The answers to some rows, in parts, and why any rows have none. Such a row is a part of its own, `blank`."""
    try:
        return [answer(slice(start, stop))], {}
    except Exception as error:
        if not blames_sample(error):
            raise
        if stop - start == 1:
            return [blank], {start: f"the model raised {error!r}"}
    middle = (start + stop) // 2
    first, second = bisect_faults(answer, blank, middle, start), bisect_faults(answer, blank, stop, middle)
    return first[0] + second[0], first[1] | second[1]
